"""The command in real processes. They are forked from one that has done the imports, which take ten seconds."""

import importlib
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

# Where the first process finds what to import, even if the environment is another checkout's.
_IMPORTS = os.pathsep.join(str(Path(__file__).parents[1] / name) for name in ("tests", "src"))
_FORKS = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
_FORKS.set_forkserver_preload(["preloaded"])


def _main(arguments, folder, environment, prepare):
    importlib.import_module("preloaded")  # Windows cannot fork
    os.environ.update(environment)
    for number, (name, mode) in enumerate((("in", "r"), ("out", "w"), ("err", "w"))):
        with open(folder / name, mode) as file:
            os.dup2(file.fileno(), number)
    sys.stdin, sys.argv = os.fdopen(0), ["potluck", *arguments]
    if "HF_ENDPOINT" in environment:  # the hub's client has read its settings already
        importlib.reload(importlib.import_module("huggingface_hub.constants"))
        importlib.import_module("huggingface_hub.hf_api").api.endpoint = environment["HF_ENDPOINT"]
    if prepare:
        prepare()
    from potluck.__main__ import main

    main()


class Command:
    """`prepare` runs first, in the new process. Its resident size says nothing of a user's."""

    def __init__(self, *arguments, stdin=b"", env=None, prepare=None):
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        for name, data in (("in", stdin), ("out", b""), ("err", b"")):
            (self._folder / name).write_bytes(data)
        os.environ["PYTHONPATH"] = _IMPORTS
        settings = (list(map(str, arguments)), self._folder, os.environ | (env or {}), prepare)
        self._process = _FORKS.Process(target=_main, args=settings, daemon=True)
        self._process.start()
        self.pid = self._process.pid

    @property
    def out(self):
        return (self._folder / "out").read_text("utf-8")

    @property
    def err(self):
        return (self._folder / "err").read_text("utf-8")

    @property
    def running(self):
        return self._process.is_alive()

    def signal(self, number):
        if self.running:
            os.kill(self.pid, number)

    def kill(self):
        self._process.kill()
        self._process.join()

    def wait(self, timeout_s=300):
        self._process.join(timeout_s)
        self.kill()
        return self._process.exitcode, self.out, self.err


def forked(*arguments, **options):
    return Command(*arguments, **options).wait()


def fill_the_output():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


def until(condition, timeout_s=120, pause_s=0.01):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause_s)
    return result
