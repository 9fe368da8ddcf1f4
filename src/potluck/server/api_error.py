"""A request's failure, which each dialect writes in its own form."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """`code` is OpenAI's word for the cause, and `param` is the field at fault."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        self.status, self.code, self.param = status, code, param
        self.message = message.encode(errors="replace").decode()

    @property
    def body(self) -> dict[str, Any]:
        """OpenAI's form, which the page reads too."""
        kind = _KINDS.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self, body: Mapping[str, Any] | None = None) -> JSONResponse:
        headers = {"Retry-After": "1"} if self.status in (429, 503) else None
        return JSONResponse(body or self.body, self.status, headers)
