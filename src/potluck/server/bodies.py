"""Reading and checking a request's body, within limits that bound its memory."""

import asyncio
import itertools
import re

from pydantic import ValidationError
from starlette.requests import Request

from potluck.server.api_error import ApiError
from potluck.server.dialects.dialect import Parsed
from potluck.units import MIB, format_size

_BODY_BYTES = 2 * MIB
_READ_S = 30.0
# Commas and brackets count a body's values before any is made. One of its own takes up to a kilobyte while it is
# checked. A token id takes a tenth of that, and so does a value in a string, such as a call's arguments.
_MOST_VALUES, _MOST_IN_ALL = 30_000, 250_000
_STRING = rb'"(?:[^"\\]++|\\.)*+"?'
_VALUES = re.compile(_STRING + rb"|([,\[{])", re.DOTALL)
_VALUES_BUT_IDS = re.compile(_STRING + rb"|(?:,\s*+[0-9]++)++|([,\[{])", re.DOTALL)


async def read_body(request: Request) -> bytearray:
    body = bytearray()
    try:
        async with asyncio.timeout(_READ_S):
            async for piece in request.stream():
                body += piece
                if len(body) > _BODY_BYTES:
                    raise ApiError(413, f"the request is larger than {format_size(_BODY_BYTES)}.")
    except TimeoutError:
        raise ApiError(408, "the request's body did not arrive.") from None
    return body


def parse_body(body: bytearray, kind: type[Parsed]) -> Parsed:
    _check_values(body, _VALUES_BUT_IDS if getattr(kind, "takes_token_ids", False) else _VALUES)
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_url=False, include_context=False, include_input=False)[0]
        path = ".".join(map(str, first["loc"]))[:200]
        reason = "potluck does not support this option" if first["type"] == "extra_forbidden" else first["msg"]
        reason = reason.removeprefix("Value error, ")
        raise ApiError(400, f"{path}: {reason}." if path else f"{reason}.", param=path or None) from None


def _check_values(body: bytearray, pattern: re.Pattern[bytes]) -> None:
    in_all = sum(map(body.count, (b",", b"[", b"{")))
    if in_all > _MOST_IN_ALL:
        raise ApiError(413, f"the request has more than {_MOST_IN_ALL:,} commas and brackets.")
    if in_all > _MOST_VALUES:
        values = (match for match in pattern.finditer(body) if match.lastindex)
        if any(itertools.islice(values, _MOST_VALUES, None)):
            raise ApiError(413, f"the request has more than {_MOST_VALUES:,} commas and brackets outside its strings.")
