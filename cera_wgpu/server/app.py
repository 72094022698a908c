"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from cera_wgpu.errors import Error
from cera_wgpu.llm.embedding import EmbeddingModel
from cera_wgpu.llm.model import Model
from cera_wgpu.llm.options import checked_options
from cera_wgpu.server import requests
from cera_wgpu.server.errors import Refusal, refusal
from cera_wgpu.server.exchange import Endpoint, Exchange
from cera_wgpu.server.guards import Access
from cera_wgpu.server.metrics import Metrics
from cera_wgpu.server.responses import ChatShape, Shape, TextShape, embeddings
from cera_wgpu.server.worker import Job, Worker

PREPARING_THREADS = 4
EMBEDDED_AT_ONCE = 16384  # tokens, after which other requests get a turn and an abandoned one ends

T = TypeVar("T")


class Service:
    """One model behind OpenAI's routes."""

    def __init__(self, model: Model, name: str) -> None:
        self._model, self._name, self._created = model, name, int(time.time())
        self.metrics = Metrics()
        self._worker = None if isinstance(model, EmbeddingModel) else Worker(model.engine, self.metrics)
        self._preparing = ThreadPoolExecutor(PREPARING_THREADS, "cera-wgpu prepare")
        self._compiling = ThreadPoolExecutor(PREPARING_THREADS, "cera-wgpu grammar")

    def app(self, access: Access) -> Starlette:
        handlers = {
            "/v1/chat/completions": self._chat,
            "/v1/completions": self._completions,
            "/v1/embeddings": self._embeddings,
        }
        endpoint = Endpoint(handlers, self.metrics)
        routes = [
            Route("/health", self._health),
            Route("/metrics", self._metrics),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            *(Route(path, endpoint, methods=["POST"]) for path in handlers),
        ]
        return Starlette(False, routes, access.middleware(), {HTTPException: _no_route}, self._lifespan)

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        if self._worker:
            self._worker.start()
        try:
            yield
        finally:
            for threads in self._preparing, self._compiling:
                threads.shutdown(wait=False, cancel_futures=True)
            if self._worker:
                await asyncio.to_thread(self._worker.stop)

    async def _health(self, request: Request) -> Response:
        fault = self._worker.fault() if self._worker else self._model.device.stream.fault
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

    async def _aside(self, work: Callable[..., T], *arguments: Any, compiles: bool = False) -> T:
        """Runs what can take long off the event loop. A grammar can take seconds, so it has other threads."""
        threads = self._compiling if compiles else self._preparing
        return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)

    async def _chat(self, body: bytes, exchange: Exchange) -> None:
        request = await self._aside(requests.parsed, requests.ChatRequest, body)
        shape = await self._aside(self._prepare_chat, request, compiles=request.has_grammar())
        await self._answer(request, shape, exchange)

    async def _completions(self, body: bytes, exchange: Exchange) -> None:
        request = await self._aside(requests.parsed, requests.CompletionRequest, body)
        shape = await self._aside(self._prepare_completion, request, compiles=request.has_grammar())
        await self._answer(request, shape, exchange)

    def _prepare_chat(self, request: requests.ChatRequest) -> Shape:
        prompter = self._model.prompter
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
        return ChatShape(self._name, prompter.tokenizer, generations, request.n)

    def _prepare_completion(self, request: requests.CompletionRequest) -> Shape:
        prompter = self._model.prompter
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
        return TextShape(self._name, tokenizer, generations, request.n, echoes)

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
        request, ids = await self._aside(self._prepare_embeddings, body)
        count, rows = max(EMBEDDED_AT_ONCE // max(map(len, ids)), 1), list[NDArray[np.float32]]()
        try:
            for start in range(0, len(ids), count):
                rows.extend(await self._aside(self._model.embed, ids[start : start + count]))
        except Error as error:
            raise refusal(error, 500) from None
        self.metrics.prompt_tokens.inc(tokens := sum(map(len, ids)))
        whole = partial(embeddings, self._name, rows, tokens, request.encoding_format == "base64")
        await exchange.respond(await self._aside(lambda: _json(whole())))

    def _prepare_embeddings(self, body: bytes) -> tuple[requests.EmbeddingRequest, list[NDArray[Any]]]:
        request = requests.parsed(requests.EmbeddingRequest, body)
        if not isinstance(self._model, EmbeddingModel):
            raise Refusal(400, f"{self._name} gives no embeddings; serve an embedding model for those")
        encoder = self._model.encoder
        if request.dimensions not in (None, encoder.width):
            raise Refusal(400, f"dimensions can only be {encoder.width} with this model", "dimensions")
        return request, encoder.ids(requests.listed(request.input), request.truncate)


def _json(value: object) -> Response:
    return Response(to_json(value), media_type="application/json")


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return Refusal(error.status_code, f"{error.detail}: {request.method} {request.url.path!s:.80}").response()
