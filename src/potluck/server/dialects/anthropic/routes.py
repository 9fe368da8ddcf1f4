"""Anthropic's routes."""

from functools import partial

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from potluck.server.api_error import ApiError
from potluck.server.dialects.anthropic.requests import CountBody, MessagesBody
from potluck.server.dialects.anthropic.writers import error_body
from potluck.server.dialects.dialect import Dialect, Service
from potluck.server.dialects.events import Json

_UNKNOWN_DATE = "1970-01-01T00:00:00Z"


def _claims(path: str, headers: Headers) -> bool:
    """OpenAI's API has /v1/models too."""
    return path.startswith("/v1/messages") or (path.startswith("/v1/models") and "anthropic-version" in headers)


def _routes(service: Service) -> list[Route]:
    return [
        Route("/v1/messages", partial(service.answer, kind=MessagesBody), methods=["POST"]),
        Route("/v1/messages/count_tokens", partial(_count, service), methods=["POST"]),
        Route("/v1/models", partial(_models, service)),
        Route("/v1/models/{name:path}", partial(_one_model, service)),
    ]


async def _count(service: Service, request: Request) -> Response:
    return JSONResponse({"input_tokens": await service.count(request, CountBody)})


async def _models(service: Service, _: Request) -> Response:
    page = {"data": [_model(service)], "has_more": False, "first_id": service.name, "last_id": service.name}
    return JSONResponse(page)


async def _one_model(service: Service, request: Request) -> Response:
    if request.path_params["name"] != service.name:
        raise ApiError(404, f"this server has only {service.name}.")
    return JSONResponse(_model(service))


def _model(service: Service) -> Json:
    return {
        "type": "model",
        "id": service.name,
        "display_name": service.name,
        "created_at": _UNKNOWN_DATE,
        "lifecycle": "active",
        "max_input_tokens": service.facts.context,
        "max_tokens": service.facts.context,
    }


ANTHROPIC = Dialect(_claims, _routes, error_body)
