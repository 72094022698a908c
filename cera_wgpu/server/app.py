"""The routes."""

import time
from collections.abc import Collection, Mapping
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Scope

from cera_wgpu.llm import EmbeddingModel, Model
from cera_wgpu.server import page
from cera_wgpu.server.errors import ErrorShape, Json, Refusal, openai_error
from cera_wgpu.server.exchange import Endpoint, Exchange, Handler
from cera_wgpu.server.guards import Access, client_of, route_path
from cera_wgpu.server.metrics import CountRequests, Metrics
from cera_wgpu.server.models import Models, Summary
from cera_wgpu.server.page.markdown import Formatter
from cera_wgpu.server.protocols.chat import ChatBody
from cera_wgpu.server.protocols.completions import CompletionBody
from cera_wgpu.server.protocols.embeddings import EmbeddingBody
from cera_wgpu.server.protocols.messages import MessagesBody, anthropic_error
from cera_wgpu.server.protocols.rerank import RerankBody
from cera_wgpu.server.protocols.responses import ResponsesBody, stored
from cera_wgpu.server.request import GenerationBody
from cera_wgpu.server.service import Service

PROTOCOLS: dict[str, tuple[type[GenerationBody], ErrorShape]] = {
    "/v1/chat/completions": (ChatBody, openai_error),
    "/v1/completions": (CompletionBody, openai_error),
    "/v1/responses": (ResponsesBody, openai_error),
    "/v1/messages": (MessagesBody, anthropic_error),
}


def create_app(
    models: Mapping[str, Model | EmbeddingModel],
    *,
    api_keys: Collection[str] = (),
    allow_origins: Collection[str] = (),
    allow_hosts: Collection[str] = (),
) -> Starlette:
    """Returns the ASGI application that serves these models, each under its name.

    The other arguments are the flags of `cera-wgpu serve`. It needs no lifespan events, so it can be mounted.
    """
    return application(Models(models), Access(api_keys, allow_origins, allow_hosts))


def application(models: Models, access: Access) -> Starlette:
    metrics = Metrics(lambda: [model for model in models.loaded() if isinstance(model, Model)])
    service, admitted, created = Service(models, metrics), set[Exchange](), int(time.time())
    handlers: dict[str, Handler] = {
        **{path: partial(service.generate, kind) for path, (kind, _) in PROTOCOLS.items()},
        "/v1/messages/count_tokens": partial(service.count_tokens, MessagesBody),
        "/v1/embeddings": partial(service.search, EmbeddingBody),
        "/v1/rerank": partial(service.search, RerankBody),
        "/markdown": Formatter().respond,
    }

    async def health(request: Request) -> Response:
        if faults := [model.fault for model in models.loaded() if model.fault]:
            raise Refusal(503, faults[0])
        return JSONResponse({"status": "ok"})

    async def report(request: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def list_models(request: Request) -> Response:
        listed = {name: _described(name, summary, created) for name, summary in models.summaries().items()}
        if (name := request.path_params.get("name")) is None:
            return JSONResponse({"object": "list", "data": [*listed.values()], "has_more": False})
        if name not in listed:
            raise models.not_found(name)
        return JSONResponse(listed[name])

    routes = [
        *page.routes(),
        Route("/health", health),
        Route("/metrics", report),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", list_models),
        Route("/v1/responses/{id}", _stored_response, methods=["GET", "DELETE"]),
        *(
            Route(path, Endpoint(handler, _error_shape(path), admitted), methods=["POST"])
            for path, handler in handlers.items()
        ),
    ]
    middleware = [Middleware(CountRequests, metrics), *access.middleware(_error_response)]
    return Starlette(False, routes, middleware, {HTTPException: _refuse, Refusal: _refuse})


def _described(name: str, summary: Summary, created: int) -> Json:
    """Has the fields of both OpenAI's and Anthropic's lists."""
    date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created))
    openai = {"id": name, "object": "model", "created": created, "owned_by": "cera-wgpu"}
    anthropic = {"type": "model", "display_name": name, "created_at": date, "lifecycle": "active"}
    return {**openai, **anthropic, "max_model_len": summary.longest, "capabilities": summary.capabilities}


async def _stored_response(request: Request) -> Response:
    id, client = request.path_params["id"], client_of(request.scope)
    found = stored(id, client)
    if request.method != "DELETE":
        return Response(found.response, media_type="application/json")
    client.store.delete(id)
    return JSONResponse({"id": id, "object": "response", "deleted": True})


def _error_shape(path: str) -> ErrorShape:
    return next((shape for start, (_, shape) in PROTOCOLS.items() if path.startswith(start)), openai_error)


def _error_response(scope: Scope, error: Refusal) -> Response:
    return error.response(_error_shape(route_path(scope)))


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}: {request.method} {request.url.path!s:.80}")
    assert isinstance(error, Refusal)
    return _error_response(request.scope, error)
