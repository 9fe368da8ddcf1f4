import pytest
import torch

from families import write_checkpoint


@pytest.fixture(scope="session")
def six(tmp_path_factory):
    """Two layers for each of three members."""
    settings = {"num_hidden_layers": 6, "tie_word_embeddings": True}
    return write_checkpoint(tmp_path_factory.mktemp("six") / "six", "llama", settings, torch.bfloat16)
