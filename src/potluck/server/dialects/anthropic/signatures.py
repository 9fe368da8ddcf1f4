"""A thinking block's signature. It proves nothing here, but carries hidden reasoning to the next request."""

import base64

_PREFIX = "potluck:"


def sign(hidden: str) -> str:
    return _PREFIX + base64.b64encode(hidden.encode()).decode()


def hidden_reasoning(signature: str) -> str:
    """What `sign` was given. Another server's signature holds nothing that this model could read."""
    if not signature.startswith(_PREFIX):
        return ""
    return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
