"""Driving potluck from outside: its command, and HTTP on loopback."""

import contextlib
import http.client
import json
import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from processes import Command, forked, until

CPU = ("--device", "cpu", "--threads", 1)
ANY_PORT = "127.0.0.1:0"


def flags(options):
    """The command line that means the same as these keywords."""
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if name == "shuffle":
            words += [] if value else ["--no-shuffle"]
        elif value is True:
            words.append(flag)
        elif isinstance(value, list):
            words += [word for item in value for word in (flag, item)]
        elif isinstance(value, dict):
            words += [flag, ",".join(f"{key}={item}" for key, item in value.items())]
        else:
            words += [flag, value]
    return words


def succeed(*arguments, **options):
    """Run the command, and return its standard output."""
    code, out, err = forked(*arguments, **options)
    assert code == 0, f"exit code {code}: {err}"
    return out


def json_of(*arguments, **options):
    return json.loads(succeed(*arguments, "--json", **options))


@contextlib.contextmanager
def started(*arguments, **options):
    command = Command(*arguments, **options)
    try:
        yield command
    finally:
        command.kill()


def wait_for(condition, *commands, pause_s=0.05):
    """Wait until the condition gives something, and fail at once if one of the commands ends."""

    def checked():
        for command in commands:
            assert command.running, command.err
        return condition()

    return until(checked, pause_s=pause_s)


def first_line(command):
    """What a server prints once it is ready: its URL, or its invite."""
    wait_for(lambda: "\n" in command.out, command)
    return command.out.splitlines()[0]


def page_url(command):
    return wait_for(lambda: re.search(r"(http://127\.0\.0\.1:\d+)/", command.err), command)[1]


def page_state(command, condition):
    """The page's state, once it meets a condition."""
    url = page_url(command)

    def met():
        state = request(url, "GET", "/page/state").json
        return condition(state) and state

    return wait_for(met, command)


def keep_priority():
    """A volunteer lowers its priority, at which other tests would starve it."""
    os.nice = lambda increment: 0


@dataclass(frozen=True)
class Reply:
    status: int
    content_type: str
    text: str

    @property
    def json(self):
        assert self.content_type == "application/json", self
        return json.loads(self.text)


def request(url, method, path, body=None, headers=None):
    if isinstance(body, dict):
        body = json.dumps(body)
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)) as connection:
        connection.request(method, path, body, {"Content-Type": "application/json"} | (headers or {}))
        response = connection.getresponse()
        return Reply(response.status, response.headers.get_content_type(), response.read().decode())
