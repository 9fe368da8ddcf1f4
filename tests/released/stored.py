"""The files that release 0.1.0 wrote, and working copies of them."""

import gzip
import json
import os
from pathlib import Path

SAMPLES = Path(__file__).parent / "samples" / "0.1.0"
PLACEHOLDER = b"{SAMPLES}"  # in JSON files, for the folder that holds the copy
MODIFIED_NS = 1_700_000_000 * 10**9  # hosts and quantised copies know a model by its files' sizes and times


def read_json(path):
    return json.loads(path.read_bytes())


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def expected(name):
    """What the release was given, and what it gave."""
    return read_json(SAMPLES / "expected.json")[name]


def copy_samples(folder):
    """Undo what was done to the samples to keep them in git."""
    for source in SAMPLES.rglob("*"):
        target = folder / source.relative_to(SAMPLES)
        if source.is_dir():
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.suffix == ".symlink":
            target.with_suffix("").symlink_to(source.read_text())
            continue
        data = source.read_bytes()
        if source.suffix == ".gz":
            target = target.with_suffix("")
            data = gzip.decompress(data)
        if source.suffix == ".json":
            data = data.replace(PLACEHOLDER, bytes(folder))
        target.write_bytes(data)
        set_time(target)
    return folder


def set_time(path):
    os.utime(path, ns=(MODIFIED_NS, MODIFIED_NS))


def is_untouched(path):
    """Whether nothing has written to this file since it was copied."""
    return path.stat().st_mtime_ns == MODIFIED_NS
