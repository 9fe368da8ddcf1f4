"""The routes of the Responses API, which are part of OpenAI's dialect."""

from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from potluck.server.dialects.dialect import Service
from potluck.server.dialects.openai_responses.requests import ResponseBody


def response_routes(service: Service) -> list[Route]:
    return [
        Route("/v1/responses", partial(service.answer, kind=ResponseBody), methods=["POST"]),
        Route("/v1/responses/input_tokens", partial(_count, service), methods=["POST"]),
    ]


async def _count(service: Service, request: Request) -> Response:
    return JSONResponse({"object": "response.input_tokens", "input_tokens": await service.count(request, ResponseBody)})
