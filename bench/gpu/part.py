"""One part in a process of its own: `python -m bench.gpu.part KIND ROW FOLDER FILE`. Its figures go to the file."""

import argparse
import faulthandler
import json
import signal
from collections.abc import Iterator
from pathlib import Path

from bench.gpu import logits, meters, models, peers, rows
from bench.gpu.setting import Row, Setting


def write(setting: Setting, row: Row) -> Iterator[meters.Figures]:
    yield {"path": str(models.write(row, setting.folder))}


def write_and_quantise(setting: Setting, row: Row) -> Iterator[meters.Figures]:
    yield from write(setting, row)
    rows.quantise(setting, row)


KINDS = {
    "write": write,
    "quantise": write_and_quantise,
    "logits": logits.compare,
    "rates": lambda setting, row: meters.rates(setting),
    "decode": rows.decode,
    "train": rows.train,
    "accelerate": peers.offload,
    "peft": peers.train,
}

parser = argparse.ArgumentParser()
parser.add_argument("kind", choices=KINDS)
parser.add_argument("row")
parser.add_argument("folder", type=Path)
parser.add_argument("file", type=Path)
parser.add_argument("--rehearse", action="store_true")
options = parser.parse_args()
faulthandler.enable()
faulthandler.register(signal.SIGINT, chain=True)  # so that a part that runs out of time says where it was
setting = Setting(options.folder, options.rehearse)
for figures in KINDS[options.kind](setting, setting.rows[options.row]):
    with options.file.open("a") as file:
        print(json.dumps(figures), file=file)
