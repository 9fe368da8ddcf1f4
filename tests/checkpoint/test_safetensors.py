import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save

from potluck.checkpoint.safetensors import INDEX_FILE, index_file
from potluck.checkpoint.shards import index_folder
from potluck.errors import UsageError
from potluck.memory.disk import Reader

TENSORS = st.dictionaries(
    st.text("abé.0", min_size=1, max_size=6),
    st.builds(
        lambda shape, dtype: (torch.rand(shape, generator=torch.Generator().manual_seed(len(shape))) * 9).to(dtype),
        st.lists(st.integers(1, 5), max_size=3),
        st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool]),
    ),
    min_size=1,
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 20) | st.floats() | st.just("F32"), st.lists, max_leaves=4
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "model.safetensors"


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


@given(TENSORS)
def test_reads_what_the_safetensors_package_wrote(path, tensors):
    path.write_bytes(save(tensors, metadata={"format": "pt"}))
    reader = Reader()
    torch.testing.assert_close(
        {stored.name: reader.read_small(stored) for stored in index_file(path)}, tensors, atol=0, rtol=0
    )
    reader.close()


@given(TENSORS, st.floats(0, 1, exclude_max=True))
def test_a_file_cut_anywhere_is_called_truncated(path, tensors, share):
    data = save(tensors)
    path.write_bytes(data[: int(len(data) * share)])
    with pytest.raises(UsageError, match="truncated"):
        index_file(path)


@given(
    JSON
    | st.fixed_dictionaries({"a": JSON | st.fixed_dictionaries({"dtype": JSON, "shape": JSON, "data_offsets": JSON})})
)
def test_any_header_is_refused_or_stays_inside_the_file(path, header):
    path.write_bytes(with_header(header, bytes(16)))
    try:
        assert all(0 <= one.offset <= path.stat().st_size - one.size_bytes for one in index_file(path))
    except UsageError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"version https://git-lfs", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "not a valid safetensors file"),
        ((10**5).to_bytes(8, "little") + b"[" * 10**5, "not JSON"),
        (with_header({"a": {"dtype": "F8_E5M2", "shape": [1], "data_offsets": [0, 1]}}, b"x"), "F8_E5M2"),
        (with_header({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}}, bytes(8)), "makes no sense"),
    ],
    ids=["pointer", "web page", "nested", "float8", "wrong length"],
)
def test_other_files_are_named_for_what_they_are(path, data, message):
    path.write_bytes(data)
    with pytest.raises(UsageError, match=message):
        index_file(path)


@pytest.mark.parametrize(
    ("shard", "message"), [("../x", "outside"), ("/x", "outside"), ("gone.safetensors", "cannot read")]
)
def test_bad_shard_names(tmp_path, shard, message):
    (tmp_path / INDEX_FILE).write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(UsageError, match=message):
        index_folder(tmp_path)
