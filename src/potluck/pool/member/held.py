"""The training state that a member has on its disk. If the client's last saved step is here, it need not be sent."""

import contextlib
import json
import shutil
from pathlib import Path

from potluck.cache import disk_bytes, write_whole
from potluck.training.folder import STATE_FILES

VERSION = 1


class HeldState:
    def __init__(self, folder: Path) -> None:
        self._folder, self._record_path = folder, folder / "held.json"

    def find(self, mark: str | None, layout: str, layers: range) -> tuple[Path, range]:
        """The file to start from, and which of `layers` it holds. Any other state is removed."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(self._record_path.read_bytes())
            held = range(max(layers.start, record["layers"][0]), min(layers.stop, record["layers"][1]))
            if held and [record[key] for key in ("version", "mark", "layout")] == [VERSION, mark, layout]:
                path = self._folder / STATE_FILES[record["file"]]
                if path.stat().st_size == record["size_bytes"]:
                    return path, held
        self.clear()
        self._folder.mkdir(parents=True)
        return self._folder / STATE_FILES[0], range(0)

    def record(self, mark: str, layout: str, layers: range, path: Path) -> None:
        record = {"version": VERSION, "mark": mark, "layout": layout, "layers": [layers.start, layers.stop]}
        record |= {"file": STATE_FILES.index(path.name), "size_bytes": path.stat().st_size}
        write_whole(self._record_path, json.dumps(record), durable=True)

    def size_bytes(self) -> int:
        return sum(map(disk_bytes, self._folder.iterdir()))

    def clear(self) -> None:
        self._record_path.unlink(missing_ok=True)
        shutil.rmtree(self._folder, ignore_errors=True)
