"""Reading and checking a request's body, within limits that bound its memory."""

import asyncio

from pydantic import ValidationError
from starlette.requests import Request

from potluck.server.api_error import ApiError
from potluck.server.dialects.dialect import Parsed
from potluck.units import MIB, format_size

BODY_BYTES = 2 * MIB
_MOST_VALUES = 30_000  # each takes up to a kilobyte while it is checked
_READ_S = 30.0


async def read_body(request: Request) -> bytearray:
    body = bytearray()
    try:
        async with asyncio.timeout(_READ_S):
            async for piece in request.stream():
                body += piece
                if len(body) > BODY_BYTES:
                    raise ApiError(413, f"the request is larger than {format_size(BODY_BYTES)}.")
    except TimeoutError:
        raise ApiError(408, "the request's body did not arrive.") from None
    return body


def parse_body(body: bytearray, kind: type[Parsed]) -> Parsed:
    if sum(map(body.count, (b",", b"[", b"{"))) > _MOST_VALUES:
        raise ApiError(413, f"the request has more than {_MOST_VALUES:,} commas and brackets.")
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        path = ".".join(map(str, first["loc"]))[:200]
        reason = "potluck does not support this option" if first["type"] == "extra_forbidden" else first["msg"]
        reason = reason.removeprefix("Value error, ")
        raise ApiError(400, f"{path}: {reason}." if path else f"{reason}.", param=path or None) from None
