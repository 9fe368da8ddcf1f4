"""What takes long to make again in the cache, which POTLUCK_CACHE names: quantised copies, and GGUF's settings."""

import hashlib
import json
import os

import pytest

from released.driving import CPU, flags, json_of, succeed
from released.stored import MODIFIED_NS, expected, is_untouched, read_json


@pytest.fixture
def cache(samples, own_cache):
    folder = samples / "cache"
    (folder / "kernels").symlink_to(own_cache / "kernels")
    return folder


def test_a_quantised_copy_is_used_as_it_is(samples, cache):
    source = (samples / "model" / "model.safetensors").resolve()
    name = "int4-" + hashlib.sha256(repr([source]).encode()).hexdigest()[:24]
    copy = (cache / "quantised" / "int4").rename(cache / "quantised" / name)
    manifest = read_json(copy / "manifest.json")
    manifest["stamp"][1] = MODIFIED_NS  # the time of the weights' file
    (copy / "manifest.json").write_text(json.dumps(manifest))

    arguments = "eval", samples / "model", "--data", samples / "text.txt", "--quant", "int4"
    result = json_of(*arguments, *CPU, env={"POTLUCK_CACHE": str(cache)})
    assert os.listdir(cache / "quantised") == [name]
    assert is_untouched(copy / "weights.bin")
    assert result["loss"] == pytest.approx(expected("cache")["int4_loss"], abs=0.01)  # only x86 rounds activations


def test_a_derived_folder_is_used_as_it_is(samples, cache):
    answer, before = expected("cache")["gguf"], sorted((cache / "derived").glob("*/*"))
    arguments = "run", samples / "model.gguf", answer["prompt"], *flags(answer["options"])
    assert json_of(*arguments, *CPU, env={"POTLUCK_CACHE": str(cache)})["token_ids"] == answer["token_ids"]
    assert os.listdir(cache / "derived") == [before[0].parent.name]
    assert all(map(is_untouched, before))


def test_the_cache_is_listed_and_cleared(samples):
    cache = samples / "cache"
    assert "int4" in succeed("cache", env={"POTLUCK_CACHE": str(cache)})
    succeed("cache", "clear", env={"POTLUCK_CACHE": str(cache)})
    assert os.listdir(cache) == []
