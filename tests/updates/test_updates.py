"""The update format, against the safetensors package and the manual's description of it."""

import hashlib
import json
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

from potluck import UsageError
from potluck.updates import codec, flat_params, update_file
from potluck.updates.flat_params import Span
from potluck.updates.update_file import Header, UpdateFile, write_update

HEADER = Header("ab" * 12, {"one": 5, "two": 7}, "owner/model", 3)


def noise(count, seed=0):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def write(path, values, bits, header=HEADER, keep_error=None):
    shapes = {name: tuple(value.shape) for name, value in values.items()}
    write_update(path, header, shapes, bits, lambda s: values[s.name].flatten()[s.start :][: s.size], keep_error)
    return path


@given(st.integers(1, 600), st.integers(0, 9), st.integers(1, 5), st.floats(-8, 3), st.sampled_from([2, 4]))
def test_rounding_never_leaves_more_than_there_was(count, seed, power, exponent, bits):
    """Or else the error that is fed back would grow."""
    values = noise(count, seed) ** power * 10**exponent
    assert (values - codec.decode(codec.encode(values, bits), bits)[:count]).norm() < values.norm()


@pytest.mark.parametrize(("bits", "least"), [(2, 0.1175), (4, 0.0095)])
def test_the_error_is_that_of_the_best_levels_for_normal_values(bits, least):
    values = noise(1 << 16)
    assert (values - codec.decode(codec.encode(values, bits), bits)).square().mean() < least
    assert not codec.decode(codec.encode(torch.zeros(5), bits), bits).any()


def test_another_reader_can_follow_the_manual(tmp_path):
    values = {"b": noise(300).view(3, 100), "a": noise(7)}
    with safe_open(write(tmp_path / "exact", values, 32), "pt") as file:
        assert all(torch.equal(file.get_tensor(name), value) for name, value in values.items())
    with safe_open(path := write(tmp_path / "coded", values, 2), "pt") as file, UpdateFile(path) as own:
        fields, blocks = file.metadata(), {name: file.get_tensor(name) for name in values}
        assert (fields["tokens"], json.loads(fields["parts"]), own.header) == ("12", HEADER.parts, HEADER)
        stated, shapes = fields.pop("sha256"), {"a": [1, 34], "b": [3, 34]}
        start = json.dumps([fields, shapes], sort_keys=True, separators=(",", ":")).encode()
        assert hashlib.sha256(start + b"".join(one.numpy().tobytes() for one in blocks.values())).hexdigest() == stated
        levels = torch.tensor([-1.5104, -0.4528, 0.4528, 1.5104])
        read = [
            levels[int(block[2 + at // 4]) >> 2 * (at % 4) & 3] * block[:2].clone().view(torch.bfloat16).float()
            for block in blocks["b"]
            for at in range(128)
        ]
        assert torch.equal(torch.cat(read)[:300], own.read(Span("b", 0, 300)))


@given(st.integers(0, 999), st.integers(1, 1000), st.sampled_from([2, 4, 32]))
def test_any_span_and_its_kept_error_add_up_to_the_values(start, size, bits):
    values, errors, size = noise(1000), torch.zeros(1000), min(size, 1000 - start)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(flat_params, "SPAN_VALUES", 256)
        path = write(Path(folder, "u"), {"w": values}, bits, HEADER, lambda s, e: errors[s.start :][: s.size].copy_(e))
        with UpdateFile(path) as file:
            torch.testing.assert_close(file.read(Span("w", start, size)), (values - errors)[start : start + size])


@given(st.integers(0, 10**6), st.integers(1, 255), st.booleans())
def test_damage_anywhere_is_refused_by_name(place, change, cut):
    with tempfile.TemporaryDirectory() as folder:
        data = bytearray((path := write(Path(folder, "u"), {"w": noise(300)}, 2)).read_bytes())
        place %= len(data)
        data[place] ^= change
        path.write_bytes(data[:place] if cut else data)
        if cut or not chr(data[place]).isspace():  # which is as good as the header's padding
            with pytest.raises(UsageError, match=str(path)), UpdateFile(path) as file:
                file.verify()


def test_a_newer_format_and_a_model_are_named(tmp_path, monkeypatch, tiny):
    with monkeypatch.context() as patch:
        patch.setattr(update_file, "VERSION", 2)
        newer = write(tmp_path / "newer", {"w": noise(3)}, 32)
    for path, message in [(newer, "format version '2'"), (tiny("llama") / "model.safetensors", "is not an update")]:
        with pytest.raises(UsageError, match=message):
            UpdateFile(path)


@pytest.mark.parametrize("parts", [{}, {"a": 0}, {"a": 9, "b": -1}, {"a": 1 << 62}])
def test_impossible_token_counts_are_refused(tmp_path, parts):
    with pytest.raises(UsageError, match="makes no sense"):
        UpdateFile(write(tmp_path / "u", {"w": noise(3)}, 32, Header("ab", parts)))
