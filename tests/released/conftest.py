import pytest

from released.stored import copy_samples


@pytest.fixture
def samples(tmp_path):
    """A copy of the samples for one test."""
    return copy_samples(tmp_path / "samples")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A copy of the samples for all the tests of a module."""
    return copy_samples(tmp_path_factory.mktemp("samples"))
