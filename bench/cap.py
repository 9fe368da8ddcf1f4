"""Running a command as if with less RAM: in a control group that counts the page cache too. Linux, as root."""

import itertools
import json
import os
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MOUNT = Path("/sys/fs/cgroup")
_NUMBERS = itertools.count()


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
    with capped(cap_mib) as prefix:
        words = [*prefix, *map(str, command)]
        done = subprocess.run(words, input=stdin, capture_output=True, text=True, env=os.environ | dict(env or {}))
    if done.returncode:
        raise RunFailed("killed for memory" if done.returncode == -9 else done.stderr.strip()[-600:])
    return [json.loads(line) for line in done.stdout.splitlines()]


@contextmanager
def capped(cap_mib: int | None) -> Iterator[list[str]]:
    """What to put before a command."""
    if cap_mib is None:
        yield []
        return
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    size, name = cap_mib << 20, f"potluck-bench-{os.getpid()}-{next(_NUMBERS)}"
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
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        while (group / "cgroup.procs").read_text():  # a network helper ends just after its owner
            time.sleep(0.05)
        group.rmdir()
