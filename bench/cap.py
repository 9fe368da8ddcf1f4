"""Running a command as if with less RAM: in a control group that counts the page cache too. Linux, as root."""

import json
import os
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MOUNT = Path("/sys/fs/cgroup")


class RunFailed(Exception):
    pass


def drop_from_page_cache(files: Iterable[Path]) -> None:
    """Pages that are already cached would not be charged to the group."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_json(command: Sequence[object], cap_mib: int | None = None, stdin: str = "") -> Any:
    return run_json_lines(command, cap_mib, stdin)[-1]


def run_json_lines(
    command: Sequence[object], cap_mib: int | None, stdin: str, env: Mapping[str, str] | None = None
) -> list[Any]:
    words = [str(word) for word in command]
    with _group(cap_mib) as members:
        if members:
            words = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(members), *words]
        done = subprocess.run(words, input=stdin, capture_output=True, text=True, env=os.environ | dict(env or {}))
    if done.returncode:
        raise RunFailed("killed for memory" if done.returncode == -9 else done.stderr.strip()[-600:])
    return [json.loads(line) for line in done.stdout.splitlines()]


@contextmanager
def _group(cap_mib: int | None) -> Iterator[Path | None]:
    if cap_mib is None:
        yield None
        return
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    size, name = cap_mib << 20, f"potluck-bench-{os.getpid()}"
    if own := next((path for _, controllers, path in lines if "memory" in controllers.split(",")), None):
        group, limits = (
            MOUNT / "memory" / own.lstrip("/") / name,
            {"memory.limit_in_bytes": size, "memory.swappiness": 0},
        )
    else:  # version 2, where a group that has processes cannot have limited children
        group, limits = MOUNT / name, {"memory.max": size, "memory.swap.max": 0}
    try:
        group.mkdir()
    except OSError as error:
        raise SystemExit(f"cannot make the control group {group}: {error.strerror}. Run this as root.") from error
    try:
        for index, (file, value) in enumerate(limits.items()):
            if index == 0 or (group / file).exists():
                (group / file).write_text(str(value))
        yield group / "cgroup.procs"
    finally:
        group.rmdir()
