import json

import pytest

ROWS = [{"prompt": f"Say {'no ' * (number % 4)}{number}", "completion": f"It is {number * 7}."} for number in range(12)]


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    (path := tmp_path_factory.mktemp("data") / "chats.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return path
