"""The routes."""

import asyncio
import base64
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from cera_wgpu.llm.embedding import EmbeddingModel
from cera_wgpu.llm.model import Model
from cera_wgpu.llm.options import checked_options
from cera_wgpu.server import requests
from cera_wgpu.server.errors import Refusal, refusal
from cera_wgpu.server.guards import Access
from cera_wgpu.server.metrics import Metrics
from cera_wgpu.server.responses import ChatShape, Shape, TextShape
from cera_wgpu.server.worker import Job, Worker

MOST_REQUESTS = 512  # that are being read, prepared or answered
PREPARING_THREADS = 4
CLIENT_LEFT = 499  # only in the metrics
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]

T = TypeVar("T")
Handler = Callable[[bytes, "Exchange"], Awaitable[None]]


class Exchange:
    """The sending side of one request."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._asgi, self._send = (scope, receive, send), send
        self.streaming = False

    async def respond(self, response: Response) -> None:
        await response(*self._asgi)

    async def events(self, events: list[Any], last: bool = False) -> None:
        if not self.streaming:
            self.streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        body = b"".join([b"data: %s\n\n" % to_json(event) for event in events]) + b"data: [DONE]\n\n" * last
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def refuse(self, error: Refusal) -> None:
        await (self.events([error.body()], last=True) if self.streaming else self.respond(error.response()))


class Endpoint:
    """Admits a request, reads its body, and runs a handler for as long as the client stays."""

    def __init__(self, service: "Service", handler: Handler) -> None:
        self._service, self._handler = service, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, exchange, status = self._service, Exchange(scope, receive, send), CLIENT_LEFT
        service.requests += 1
        try:
            if service.requests > MOST_REQUESTS:
                raise Refusal(503, f"the server has {MOST_REQUESTS} requests already; try again later")
            body = await requests.read_body(Request(scope, receive))
            # Once the body is read, the only message left is that the client has gone.
            work, gone = (
                asyncio.ensure_future(self._handler(body, exchange)),
                asyncio.ensure_future(receive()),
            )
            try:
                await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            finally:
                work.cancel()
                gone.cancel()
            if work.done():
                work.result()
                status = 200
        except Exception as error:
            status = (refused := refusal(error)).status
            await exchange.refuse(refused)
        finally:
            service.requests -= 1
            service.metrics.requests.labels(status).inc()


class Service:
    """One model behind OpenAI's routes."""

    def __init__(self, model: Model, name: str) -> None:
        self._model, self._name, self._created = model, name, int(time.time())
        self.metrics, self.requests = Metrics(), 0
        self._worker = None if isinstance(model, EmbeddingModel) else Worker(model._engine, self.metrics)
        self._preparing = ThreadPoolExecutor(PREPARING_THREADS, "cera-wgpu prepare")

    def app(self, access: Access) -> Starlette:
        routes = [
            Route("/health", self._health),
            Route("/metrics", self._metrics),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/v1/chat/completions", Endpoint(self, self._chat), methods=["POST"]),
            Route("/v1/completions", Endpoint(self, self._completions), methods=["POST"]),
            Route("/v1/embeddings", Endpoint(self, self._embeddings), methods=["POST"]),
        ]
        return Starlette(False, routes, access.middleware(), {HTTPException: _no_route}, self._lifespan)

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        if self._worker:
            self._worker.start()
        try:
            yield
        finally:
            self._preparing.shutdown(wait=False, cancel_futures=True)
            if self._worker:
                await asyncio.to_thread(self._worker.stop)

    async def _health(self, request: Request) -> Response:
        fault = self._worker.fault() if self._worker else self._model.device._stream.fault
        return Refusal(503, fault).response() if fault else _json({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        model = {"id": self._name, "object": "model", "created": self._created, "owned_by": "cera-wgpu"}
        model["max_model_len"] = self._model.context
        if "name" not in request.path_params:
            return _json({"object": "list", "data": [model]})
        if request.path_params["name"] != self._name:
            return Refusal(404, f"this server has only {self._name}", "model", "model_not_found").response()
        return _json(model)

    async def _aside(self, work: Callable[..., T], *arguments: Any) -> T:
        """Runs what can take long, such as a template or a grammar's compiler, off the event loop."""
        return await asyncio.get_running_loop().run_in_executor(self._preparing, work, *arguments)

    async def _chat(self, body: bytes, exchange: Exchange) -> None:
        await self._answer(*await self._aside(self._prepare_chat, body), exchange)

    async def _completions(self, body: bytes, exchange: Exchange) -> None:
        await self._answer(*await self._aside(self._prepare_completion, body), exchange)

    def _prepare_chat(self, body: bytes) -> tuple[requests.GenerationRequest, Shape]:
        request, prompter = requests.parsed(requests.ChatRequest, body), self._model._prompter
        if request.top_logprobs and not request.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        options = checked_options(
            request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens,
            request.temperature,
            logprobs=request.top_logprobs if request.logprobs else None,
            tools=request.tools,
            tool_choice=request.tool_choice,
            variables=request.variables(),
            **request.options(),
        )
        prompt = prompter.chat(request.messages, options, request.parallel_tool_calls)
        generations = [prompter.generation(prompt, options, i) for i in range(request.n)]
        return request, ChatShape(self._name, prompter.tokenizer, generations, request.n)

    def _prepare_completion(self, body: bytes) -> tuple[requests.GenerationRequest, Shape]:
        request, prompter = requests.parsed(requests.CompletionRequest, body), self._model._prompter
        options = checked_options(
            request.max_tokens, request.temperature, logprobs=request.logprobs, **request.options()
        )
        given, tokenizer = request.prompts(), prompter.tokenizer
        prompts = [prompt for each in given for prompt in [prompter.plain(each, options)] * request.n]
        scored = request.echo and request.logprobs is not None
        generations = [prompter.generation(prompt, options, i, scored) for i, prompt in enumerate(prompts)]
        echoes = None
        if request.echo:
            echoes = [p if isinstance(p, str) else tokenizer.decode(p) if tokenizer else "" for p in given]
        return request, TextShape(self._name, tokenizer, generations, request.n, echoes)

    async def _answer(self, request: requests.GenerationRequest, shape: Shape, exchange: Exchange) -> None:
        assert self._worker  # an embedding model has refused to prepare the request
        with self._worker.running(job := Job(shape.generations, request.stream)):
            await job.news()
            while request.stream:
                chunks = [shape.chunk(i, g.read()) for i, g in enumerate(shape.generations) if g.has_news]
                await exchange.events(chunks)
                if all(generation.finish for generation in shape.generations):
                    break
                await job.news()
        if request.stream:
            await exchange.events([shape.usage_chunk()] * request.stream_options.include_usage, last=True)
        else:
            await exchange.respond(await self._aside(lambda: _json(shape.whole())))

    async def _embeddings(self, body: bytes, exchange: Exchange) -> None:
        await exchange.respond(await self._aside(self._embed, body))

    def _embed(self, body: bytes) -> Response:
        request = requests.parsed(requests.EmbeddingRequest, body)
        if not isinstance(self._model, EmbeddingModel):
            raise Refusal(400, f"{self._name} gives no embeddings; serve an embedding model for those")
        ids = self._model._encoder.ids(requests.listed(request.input), truncate=False)
        rows, packed = self._model.embed(ids).astype("<f4"), request.encoding_format == "base64"
        vectors = (base64.b64encode(row.tobytes()).decode() if packed else row.tolist() for row in rows)
        data = [{"object": "embedding", "index": i, "embedding": vector} for i, vector in enumerate(vectors)]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, ids)))
        return _json({"object": "list", "data": data, "model": self._name, "usage": usage})


def _json(value: object) -> Response:
    return Response(to_json(value), media_type="application/json")


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return Refusal(error.status_code, f"{error.detail}: {request.method} {request.url.path!s:.80}").response()
