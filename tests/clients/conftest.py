"""One server of a real model, for real clients: `make test-clients MODEL=...`."""

import os
import signal

import pytest

from processes import Command, until


@pytest.fixture(scope="session")
def model():
    return os.environ["MODEL"]


@pytest.fixture(scope="session")
def url(model):
    """The server's address, without a path. Its key is `key`."""
    command = Command("serve", model, "--listen", "127.0.0.1:0", "--api-key", "key")
    try:
        until(lambda: command.out or not command.running, timeout_s=3600, pause_s=0.2)
        assert command.running, command.err
        yield command.out.strip().removesuffix("/v1")
    finally:
        command.signal(signal.SIGTERM)
        _, _, err = command.wait()
    assert "Traceback" not in err, err
