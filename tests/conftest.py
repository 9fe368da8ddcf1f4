import functools
import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when transformers first imports it

# A test must not find what another has computed. Those of the prefix cache give its size themselves.
os.environ["POTLUCK_PREFIX_CACHE"] = "off"

from attention_families import write_family
from families import FAMILIES, load_stock, write_checkpoint
from unsupported import LEFT_OUT, reason_to_skip

collect_ignore = LEFT_OUT

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := reason_to_skip(item.nodeid):
            item.add_marker(pytest.mark.skip(reason))


def pytest_collection_finish():
    gc.freeze()  # or each collection walks all of torch and transformers


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Waking a second thread costs tiny models more than it gives. Kernels are tested with several.

    A fixture would come after those of the module, whose results would then be rounded differently.
    """
    torch.set_num_threads(2 if item.path.parent.name in ("backends", "cli") else 1)


@pytest.fixture(scope="session", autouse=True)
def own_cache():
    """Inside the checkout, as the system's temporary folder may be a tmpfs, where potluck will not spill."""
    build = Path(__file__).parent.parent / "build"
    build.mkdir(exist_ok=True)
    os.environ["POTLUCK_CACHE"] = folder = tempfile.mkdtemp(dir=build)
    # Test processes share compiled kernels, which are filed by their source and their processor.
    (build / "kernels").mkdir(exist_ok=True)
    Path(folder, "kernels").symlink_to(build / "kernels")
    yield Path(folder)
    shutil.rmtree(folder, ignore_errors=sys.platform == "win32")  # which cannot remove a file that a test left open


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a family's tiny checkpoint."""
    return functools.cache(lambda name: write_checkpoint(tmp_path_factory.mktemp(name), *FAMILIES[name]))


@pytest.fixture(scope="session")
def stock(tiny):
    return functools.cache(lambda name: load_stock(tiny(name)))


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """The folder and the stock model of a family in `attention_families`."""

    @functools.cache
    def write(name):
        folder = write_family(tmp_path_factory.mktemp(name), name)
        return folder, load_stock(folder)

    return write


@pytest.fixture
def llama_copy(tiny, tmp_path):
    """A checkpoint that the test may damage."""
    return shutil.copytree(tiny("llama"), tmp_path / "model")
