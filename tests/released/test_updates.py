"""Update files. The values that they should give are decoded here, as docs/formats.md describes."""

import functools
import hashlib
import json
import os

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from released.driving import succeed
from released.shapes import assert_shape
from released.stored import expected, read_json

POSITIVE_LEVELS = {2: [0.4528, 1.5104], 4: [0.1284, 0.3881, 0.6568, 0.9424, 1.2562, 1.6181, 2.0690, 2.7326]}


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def decoded(tensor, bits, shape):
    if bits == 32:
        return tensor
    positive = torch.tensor(POSITIVE_LEVELS[bits])
    levels = torch.cat([-positive.flip(0), positive])
    scales = tensor[:, :2].contiguous().view(torch.bfloat16).float()  # (blocks, 1)
    codes = (tensor[:, 2:, None].long() >> torch.arange(0, 8, bits)) % 2**bits  # (blocks, bytes, codes in a byte)
    values = scales * levels[codes.flatten(1)]  # (blocks, 128)
    return values.flatten()[: shape.numel()].view(shape)


def differences_in(path, base):
    bits = int(metadata_of(path)["bits"])
    return {name: decoded(tensor, bits, base[name].shape) for name, tensor in load_file(path).items()}


def checksum_of(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    metadata = {key: value for key, value in header.pop("__metadata__").items() if key != "sha256"}
    shapes = {name: entry["shape"] for name, entry in header.items()}
    covered = json.dumps([metadata, shapes], sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(covered.encode() + data[start:]).hexdigest()


def merge(samples, *arguments):
    """The updates name their base by a path from the samples' folder."""
    succeed("merge", *arguments, prepare=functools.partial(os.chdir, samples))


@pytest.fixture(scope="module")
def base(shared):
    return {name: tensor.float() for name, tensor in load_file(shared / "model" / "model.safetensors").items()}


@pytest.mark.parametrize("names", ["32", "4", "2", "2 4 32"])
def test_updates_merge_to_their_mean_by_tokens(shared, base, tmp_path, names):
    paths = [shared / "updates" / f"{bits}.safetensors" for bits in names.split()]
    merge(shared, *paths, "--out", tmp_path)

    tokens = {path: int(metadata_of(path)["tokens"]) for path in paths}
    wanted = dict(base)
    for path in paths:
        for name, difference in differences_in(path, base).items():
            wanted[name] = wanted[name] + difference * tokens[path] / sum(tokens.values())
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), wanted, atol=1e-6, rtol=0)

    parts = {id: count for path in paths for id, count in json.loads(metadata_of(path)["parts"]).items()}
    record = {"version": 1, "finished": True, "model": str, "seed": None, "parts": parts}
    assert_shape(read_json(tmp_path / "potluck.json"), record | {"fingerprint": metadata_of(paths[0])["base"]})


def test_an_update_from_scratch_is_added_to_the_same_fresh_weights(shared, tmp_path):
    merge(shared, shared / "updates" / "scratch.safetensors", "--out", tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for name, first_values in expected("updates")["scratch"].items():
        assert weights[name].flatten()[:4].tolist() == pytest.approx(first_values, abs=1e-5), name


@pytest.mark.parametrize(("bits", "error"), [(32, 1e-6), (4, 0.15), (2, 0.45)])
def test_new_updates_are_in_the_released_format(shared, base, tmp_path, bits, error):
    source, out = shared / "updates" / "32.safetensors", tmp_path / "update.safetensors"
    merge(shared, source, "--out", out, "--bits", bits)

    assert_shape(metadata_of(out), metadata_of(source) | {"bits": str(bits), "sha256": checksum_of(out)})
    exact, rounded = differences_in(source, base), differences_in(out, base)
    assert rounded.keys() == exact.keys()
    for name, difference in exact.items():
        assert (rounded[name] - difference).norm() <= error * difference.norm(), name
