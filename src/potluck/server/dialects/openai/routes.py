"""OpenAI's routes."""

from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from potluck.server.api_error import ApiError
from potluck.server.dialects.dialect import Dialect, Service
from potluck.server.dialects.events import Json
from potluck.server.dialects.openai.requests import ChatBody, CompletionBody
from potluck.server.dialects.openai_responses.routes import response_routes


def _routes(service: Service) -> list[Route]:
    return [
        Route("/v1/chat/completions", partial(service.answer, kind=ChatBody), methods=["POST"]),
        Route("/v1/completions", partial(service.answer, kind=CompletionBody), methods=["POST"]),
        *response_routes(service),
        Route("/v1/models", partial(_models, service)),
        Route("/v1/models/{name:path}", partial(_one_model, service)),
    ]


async def _models(service: Service, _: Request) -> Response:
    return JSONResponse({"object": "list", "data": [_model(service)]})


async def _one_model(service: Service, request: Request) -> Response:
    if request.path_params["name"] != service.name:
        raise ApiError(404, f"this server has only {service.name}.", "model_not_found")
    return JSONResponse(_model(service))


def _model(service: Service) -> Json:
    return {"id": service.name, "object": "model", "created": 0, "owned_by": "potluck"}


OPENAI = Dialect(claims=lambda path, headers: True, routes=_routes, error_body=lambda error: error.body)
