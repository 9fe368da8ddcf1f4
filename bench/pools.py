"""A pool of real processes on this machine, each of which can be capped or put in a namespace."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from bench.cap import RunFailed, capped, run_json
from bench.tools import WORK

POTLUCK = [sys.executable, "-m", "potluck"]
ENVIRONMENT = {"POTLUCK_CACHE": str(WORK / "cache")}


class Party:
    """A process, and the lines that it has written, each with its time."""

    def __init__(self, command: Sequence[object]) -> None:
        self.lines: list[tuple[float, str]] = []
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | ENVIRONMENT,
        )
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def said(self, words: str, since: float = 0.0) -> float | None:
        """When it first did."""
        return next((when for when, line in self.lines if when >= since and words in line), None)

    def family(self) -> list[psutil.Process]:
        return [own := psutil.Process(self.process.pid), *own.children(recursive=True)]

    def memory_bytes(self, field: str = "VmRSS") -> int:
        """With its helpers'. VmHWM gives the peak."""
        texts = [Path(f"/proc/{one.pid}/status").read_text() for one in self.family()]
        return sum(int(text.partition(f"{field}:")[2].split()[0]) << 10 for text in texts)

    def kill(self) -> None:
        helpers = self.family()[1:] if self.process.poll() is None else []
        self.process.kill()
        self.process.wait()
        self._reader.join()
        psutil.wait_procs(helpers, 3)

    def _read(self) -> None:
        with self.process.stdout:
            for line in self.process.stdout:
                self.lines.append((time.monotonic(), line.rstrip()))


class Pool:
    def __init__(
        self, model: Path, folder: Path, resources: contextlib.ExitStack, inside: Callable[[str], list[str]]
    ) -> None:
        self.model, self.folder, self.invite, self.inside = model, folder, folder / "host" / "invite", inside
        self.parties: dict[str, Party] = {}
        self._resources = resources

    def start(self, name: str, *arguments: object, cap_mib: int | None = None) -> Party:
        prefix = self._resources.enter_context(capped(cap_mib))
        self.parties[name] = party = Party(
            [*prefix, *self.inside(name), *POTLUCK, *arguments, "--dir", self.folder / name]
        )
        self._resources.callback(party.kill)
        return party

    def join(self, name: str, *options: object, cap_mib: int | None = None, has_copy: bool = True) -> Party:
        options += ("--ram", f"{cap_mib}MiB") if cap_mib else ()
        options += ("--model", self.model) if has_copy else ()
        return self.start(name, "join", self.invite, "--name", name, "--device", "cpu", *options, cap_mib=cap_mib)

    def fill(self, names: Sequence[str], *options: object, **named: Any) -> dict[str, list[int]]:
        """One after another, so that each measures a quiet machine. Return their layers."""
        for name in names:
            member = self.join(name, *options, **named)
            self.wait(lambda member=member: member.said("Holding") or member.said("Standing by"))
        status = self.wait(lambda: (found := self.status())["ready"] and len(found["members"]) == len(names) and found)
        return {member["name"]: member["layers"] for member in status["members"]}

    def status(self) -> Any:
        return run_json([*self.inside("host"), *POTLUCK, "status", self.invite, "--json"])

    def wait(self, condition: Callable[[], Any], timeout_s: float = 900, pause_s: float = 0.1) -> Any:
        deadline = time.monotonic() + timeout_s
        while not (result := condition()):
            failed = [party for party in self.parties.values() if (party.process.poll() or 0) > 0]
            if failed or time.monotonic() > deadline:
                said = {name: [line for _, line in party.lines[-5:]] for name, party in self.parties.items()}
                raise RunFailed(json.dumps(said, indent=1))
            time.sleep(pause_s)
        return result


@contextlib.contextmanager
def open_pool(model: Path, *options: object, inside: Callable[[str], list[str]] | None = None) -> Iterator[Pool]:
    """On loopback, unless `inside` puts each party in a namespace."""
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as folder, contextlib.ExitStack() as resources:
        pool = Pool(model, Path(folder), resources, inside or (lambda _: []))
        pool.start("host", "host", model, *options, *([] if inside else ["--listen", "127.0.0.1:0"]))
        pool.wait(pool.invite.exists)
        yield pool
