"""Ollama's routes. What potluck does not know of the model is an empty string, as typed clients need each field."""

import hashlib
from datetime import UTC, datetime
from functools import partial

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from potluck.server.dialects.dialect import Dialect, ModelFacts, Service
from potluck.server.dialects.events import Json
from potluck.server.dialects.ollama.requests import ChatBody, GenerateBody, RawGenerateBody
from potluck.server.dialects.ollama.writers import error_body, tagged

_API_VERSION = "0.13.4"  # Ollama's, not potluck's. Clients choose features by it, and Codex wants this one or later
_STARTED = datetime.now(UTC).isoformat()
_NEVER = "2200-01-01T00:00:00Z"


def _routes(service: Service) -> list[Route]:
    return [
        Route("/api/chat", partial(service.answer, kind=ChatBody), methods=["POST"]),
        Route("/api/generate", partial(_generate, service), methods=["POST"]),
        Route("/api/show", partial(_show, service), methods=["POST"]),
        Route("/api/tags", partial(_tags, service)),
        Route("/api/ps", partial(_running, service)),
        Route("/api/version", _version),
    ]


async def _generate(service: Service, request: Request) -> Response:
    return await service.answer(request, GenerateBody if service.facts.template else RawGenerateBody)


class _ShowBody(BaseModel):
    """Any name is taken for the one model, as in a chat."""


async def _show(service: Service, request: Request) -> Response:
    await service.read(request, _ShowBody)
    facts = service.facts
    info: Json = {"general.architecture": facts.family, "general.basename": facts.name}
    if facts.context:
        info[f"{facts.family}.context_length"] = facts.context
    abilities = {"completion": True, "tools": facts.takes_tools, "thinking": facts.reasons}
    shown = {
        "modelfile": "",
        "parameters": "",
        "template": facts.template or "",
        "details": _details(facts),
        "model_info": info,
        "capabilities": [name for name, has in abilities.items() if has],
        "modified_at": _STARTED,
    }
    return JSONResponse(shown)


async def _tags(service: Service, _: Request) -> Response:
    return JSONResponse({"models": [_model(service.facts) | {"modified_at": _STARTED}]})


async def _running(service: Service, _: Request) -> Response:
    facts = service.facts
    return JSONResponse({"models": [_model(facts) | {"expires_at": _NEVER, "context_length": facts.context}]})


async def _version(_: Request) -> Response:
    return JSONResponse({"version": _API_VERSION})


def _model(facts: ModelFacts) -> Json:
    """Front ends use the digest as a key. It is not one of the weights, which would take long to read."""
    name = tagged(facts.name)
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()
    return {"name": name, "model": name, "size": facts.size_bytes, "digest": digest, "details": _details(facts)}


def _details(facts: ModelFacts) -> Json:
    unknown = dict.fromkeys(("parent_model", "format", "parameter_size", "quantization_level"), "")
    return {**unknown, "family": facts.family, "families": [facts.family]}


OLLAMA = Dialect(claims=lambda path, headers: path.startswith("/api/"), routes=_routes, error_body=error_body)
