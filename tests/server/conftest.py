import shutil
import signal

import pytest

from families import TEMPLATE
from servers import WITH_TOOLS, Server


@pytest.fixture(scope="session")
def server(tiny, tmp_path_factory):
    """Its tests need `xdist_group("serve")`, so that they share it."""
    model = shutil.copytree(tiny("llama"), (folder := tmp_path_factory.mktemp("served")) / "tiny")
    (model / "chat_template.jinja").write_text(WITH_TOOLS + TEMPLATE)
    yield (made := Server(folder, model))
    made.command.signal(signal.SIGTERM)
    assert (made.command.wait()[0], "Traceback" in made.command.err) == (130, False), made.command.err
