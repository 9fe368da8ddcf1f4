"""A pool across homes behind NATs, on slow wires, with a real model. As root: make test-nat."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

import potluck
from bench import pools
from bench.cap import run_json
from bench.internet import FORWARDED_PORT, internet
from potluck.checkpoint.locate import Checkpoint

HOMES = {"first": ["host", "client"], "second": ["a", "b"], "third": ["c"]}
PIRATE = Path(__file__).parents[2] / "examples" / "pirate.jsonl"
# So small a model is not worth a hop, unless the host is told not to mind.
SPREADING = "from potluck.planner import pool; pool._UNNOTICED_S = 60; from potluck.__main__ import main; main()"
GREEDY = {"max_tokens": 64, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def world():
    with internet(HOMES, "host", 0.1, 20e6) as made:
        yield made


@pytest.fixture(scope="module")
def pool(world):
    (checkpoint := Checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")).tensors()
    announce = ["--announce", f"{world.public('first')}:{FORWARDED_PORT}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pools, "POTLUCK", [sys.executable, "-c", SPREADING])
        with pools.open_pool(checkpoint.folder, *announce, inside=world.inside) as made:
            made.fill("ab", "--threads", 1)
            made.join("c", "--threads", 1, has_copy=False)  # its layers come from the host
            made.wait(lambda: made.parties["c"].said("Holding"))
            yield made


def client(pool, command, *arguments):
    words = [command, pool.model, *arguments, "--pool", pool.invite, "--json", "--threads", 1, "--device", "cpu"]
    return [*pool.inside("client"), *pools.POTLUCK, *map(str, words)]


def answer_amid(pool, event):
    """Return the client's notes."""
    command = client(pool, "run", "Tell a story.", "--temperature", 0, "--ignore-eos", "--max-tokens", 64)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        notes = ""
        while "The head" not in notes:
            notes += (line := process.stderr.readline())
            assert line, notes
        time.sleep(2)
        event()
        out, err = process.communicate(timeout=300)
    with potluck.load(pool.model, device="cpu") as alone:
        assert json.loads(out)["token_ids"] == alone.generate("Tell a story.", **GREEDY).token_ids, err
    return notes + err


def test_members_in_one_home_skip_the_host_and_a_brief_outage_moves_nothing(world, pool):
    def outage():
        world.plug("third", False)
        time.sleep(1.5)
        world.plug("third", True)

    notes = answer_amid(pool, outage)
    assert "Layers: a 0-9 (through the host), b 10-19, c 20-29 (through the host)." in notes
    assert "moved" not in notes


def test_training_across_homes(pool, tmp_path):
    options = ["--data", PIRATE, "--out", tmp_path / "pooled", "--steps", 2, "--holdout", 0]
    alone = potluck.train(pool.model, PIRATE, tmp_path / "alone", steps=2, holdout=0, device="cpu")
    assert run_json(client(pool, "train", *options))["losses"] == pytest.approx(alone.losses, abs=1e-4)


def test_a_home_that_vanishes_loses_its_layers_and_comes_back_by_itself(world, pool):
    assert "Layers have moved: a 0-14" in answer_amid(pool, lambda: world.plug("third", False))
    world.plug("third", True)
    pool.wait(lambda: [len(one["layers"]) for one in pool.status()["members"]] == [10] * 3, 120)
