"""Only the backends know which kinds of device there are."""

import re
from pathlib import Path

import potluck

ASKING = re.compile(r"\.is_(cuda|cpu|mps)\b|device\.type\b|torch\.(backends\.)?(cuda|mps)\b|\b(Cuda|Metal)\b[()]")


def test_no_other_code_asks_which_device_it_is_on():
    root = Path(potluck.__file__).parent
    asking = {path.relative_to(root).parts[0] for path in root.rglob("*.py") if ASKING.search(path.read_text("utf-8"))}
    assert asking == {"backends"}
