"""Answers requests with the models, so that no request holds up the others."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from cera_wgpu.errors import Error
from cera_wgpu.llm import EmbeddingModel, Model, checked_options
from cera_wgpu.server.bodies import model_name, parsed
from cera_wgpu.server.clients import Client
from cera_wgpu.server.errors import Refusal, refusal
from cera_wgpu.server.exchange import Exchange
from cera_wgpu.server.metrics import Metrics
from cera_wgpu.server.models import AnyModel, Models
from cera_wgpu.server.protocols.embeddings import EmbeddingBody
from cera_wgpu.server.protocols.rerank import RerankBody
from cera_wgpu.server.request import GenerationBody, Job, Request, Writer

THREADS = 4
LARGE_BODY = 256 << 10
MOST_REPLIES = 1024
RUNNING_AT_ONCE = 32  # of one request's replies, so that other requests find room in a step
MOST_LOGPROBS = 1 << 21  # of one request, alternatives included
SENT_AT_ONCE = 64  # updates, after which other requests get a turn
EMBEDDED_AT_ONCE = 16384  # tokens, after which other requests get a turn and an abandoned one ends
NEVER = -1e30  # a logit bias

T = TypeVar("T")
Begun: TypeAlias = tuple[GenerationBody, Request, Job, Writer]
News: TypeAlias = asyncio.Queue[list[int] | None]  # the replies that a step added to, and None at the end


class Service:
    """All that can take long runs on threads.

    Grammars and large bodies, which can take seconds, have threads of their own, so that they wait only for
    their like.
    """

    def __init__(self, models: Models, metrics: Metrics) -> None:
        self._models, self._metrics, self._replies = models, metrics, 0
        self._usual = ThreadPoolExecutor(THREADS, "cera-wgpu prepare")
        self._grammars = ThreadPoolExecutor(THREADS, "cera-wgpu grammar")
        self._embedding = ThreadPoolExecutor(THREADS, "cera-wgpu embed")
        self._large, self._large_turn = ThreadPoolExecutor(1, "cera-wgpu large"), asyncio.Lock()

    async def generate(self, kind: type[GenerationBody], exchange: Exchange) -> None:
        async with AsyncExitStack() as lease:
            name, model = await self._model(exchange, lease)
            async with self._threads_for(exchange) as threads:
                body, request, job, writer = await self._begun(kind, exchange, name, model, threads)
            with self._counted(job):
                news: News = asyncio.Queue()
                running = asyncio.create_task(self._run(job, request, news if body.stream else None, lease))
                try:
                    if body.stream:
                        await _stream(news, job, writer, exchange)
                    await running
                finally:
                    running.cancel()
        if body.stream:
            return await exchange.stream(writer.last_events(), writer.error_events, last=True)
        is_large = _logprobs(job, request) > LARGE_BODY // 64
        threads = self._large if is_large else self._usual
        await exchange.respond(await _on(threads, lambda: to_json(writer.whole())))

    async def _begun(
        self, kind: type[GenerationBody], exchange: Exchange, name: str, model: AnyModel, threads: Executor
    ) -> Begun:
        """Each change of thread delays the first token, so only a grammar makes a second one."""

        def prepare(body: GenerationBody, request: Request) -> Begun:
            job = _prepared(name, _generating(name, model), body, request, exchange.client)
            return body, request, job, request.writer(job)

        def begin() -> Begun | Callable[[], Begun]:
            body, request = _translated(kind, exchange)
            rest = partial(prepare, body, request)
            return rest if threads is self._usual and _has_grammar(request) else rest()

        begun = await _on(threads, begin)
        return await _on(self._grammars, begun) if callable(begun) else begun

    async def count_tokens(self, kind: type[GenerationBody], exchange: Exchange) -> None:
        async with AsyncExitStack() as lease:
            name, model = await self._model(exchange, lease)
            async with self._threads_for(exchange) as threads:
                _, request = await _on(threads, _translated, kind, exchange)
                count = await _on(threads, _prompt_length, _generating(name, model), request)
        await exchange.respond(to_json({"input_tokens": count}))

    async def search(self, kind: type[EmbeddingBody | RerankBody], exchange: Exchange) -> None:
        async with AsyncExitStack() as lease:
            name, model = await self._model(exchange, lease)
            async with self._threads_for(exchange) as threads:
                body: EmbeddingBody | RerankBody = await _on(
                    threads, parsed, kind, exchange.body, exchange.client
                )
                model = body.served_by(name, model)
                inputs = await _on(threads, body.inputs, model)
            lengths, results = [len(each.ids) for each in inputs], list[NDArray[np.float32]]()
            count = max(EMBEDDED_AT_ONCE // max(lengths, default=1), 1)
            try:
                for start in range(0, len(inputs), count):
                    results.extend(await _on(self._embedding, model.run, inputs[start : start + count]))
            except Error as error:
                raise refusal(error, 500) from None
        self._metrics.prompt_tokens.inc(tokens := sum(lengths))
        await exchange.respond(await _on(threads, lambda: to_json(body.response(name, results, tokens))))

    async def _model(self, exchange: Exchange, lease: AsyncExitStack) -> tuple[str, AnyModel]:
        """Returns the request's model, which stays loaded until `lease` closes.

        Only the name is read first, so that a request holds no turn and little memory while its model loads.
        """
        asked = ""
        if len(self._models.summaries()) > 1:
            async with self._threads_for(exchange) as threads:
                asked = await _on(threads, model_name, exchange.body)
        name = self._models.chosen(asked)
        return name, await lease.enter_async_context(self._models.using(self._models.base(name)))

    @asynccontextmanager
    async def _threads_for(self, exchange: Exchange) -> AsyncIterator[Executor]:
        """Large bodies are prepared one by one, since each can take many times its size meanwhile."""
        if len(exchange.body) < LARGE_BODY:
            yield self._usual
        else:
            async with self._large_turn:
                yield self._large

    @contextmanager
    def _counted(self, job: Job) -> Iterator[None]:
        if self._replies + len(job.generations) > MOST_REPLIES:
            raise Refusal(503, f"the server has room for {MOST_REPLIES} replies at once; try again later")
        self._replies += len(job.generations)
        try:
            yield
        finally:
            self._replies -= len(job.generations)

    async def _run(self, job: Job, request: Request, news: News | None, lease: AsyncExitStack) -> None:
        """Runs a job to its end, however slowly its client reads, and then lets go of the model."""
        metrics, start, has_started = self._metrics, perf_counter(), False
        try:
            _check_logprobs(job, request)
            async with aclosing(job.model.arun(job.generations, RUNNING_AT_ONCE)) as steps:
                async for indexes in steps:
                    if not has_started:
                        has_started = True
                        metrics.first_token.observe(perf_counter() - start)
                    _check_logprobs(job, request)
                    if news:
                        news.put_nowait(indexes)
        except Error as error:
            raise refusal(error, 500) from None
        finally:
            if news:
                news.put_nowait(None)
            prompt, cached, reply = job.usage()
            metrics.reply.observe(perf_counter() - start)
            metrics.prompt_tokens.inc(prompt)
            metrics.cached_tokens.inc(cached)
            metrics.reply_tokens.inc(reply)
            await lease.aclose()


async def _on(threads: Executor, work: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)


async def _stream(news: News, job: Job, writer: Writer, exchange: Exchange) -> None:
    while (indexes := await news.get()) is not None:
        events = (writer.events(i, update) for i in indexes for update in job.generations[i].unread())
        while batch := list(islice(events, SENT_AT_ONCE)):
            await exchange.stream(b"".join(batch), writer.error_events)
            if len(batch) == SENT_AT_ONCE:
                await asyncio.sleep(0)


def _translated(kind: type[GenerationBody], exchange: Exchange) -> tuple[GenerationBody, Request]:
    body = parsed(kind, exchange.body, exchange.client)
    return body, body.request(exchange.client)


def _generating(name: str, model: Model | EmbeddingModel) -> Model:
    if not isinstance(model, Model):
        raise Refusal(400, f"{name} is an embedding model or a reranker, which generates no text", "model")
    return model


def _has_grammar(request: Request) -> bool:
    options = request.options
    functions = (tool.get("function") for tool in options.get("tools", ()))
    return (
        bool(options.keys() & {"schema", "regex"})
        or options.get("tool_choice", "auto") not in ("auto", "none")
        or any(isinstance(function, dict) and function.get("strict") for function in functions)
    )


def _refuse_paths(request: Request) -> None:
    """In Python an image can be a path, which a client must never name."""
    messages = (message for prompt in request.prompts if isinstance(prompt, list) for message in prompt)
    for content in (message.get("content") for message in messages if isinstance(message, dict)):
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and part.get("type") == "image":
                raise Refusal(400, "an image is a part of type 'image_url', with a data URL", "messages")


def _prepared(name: str, model: Model, body: GenerationBody, request: Request, client: Client) -> Job:
    _refuse_paths(request)
    options: dict[str, Any] = {"temperature": 1.0, **model.recommended_sampling, **request.options}
    options["cache_salt"] = json.dumps([client.salt, body.cache_salt])
    options["lora"] = name if name in model.adapters else None
    if body.ignore_eos:
        ends = (id for id in model.ends if 0 <= id < model.vocabulary)
        options["logit_bias"] = options.get("logit_bias", {}) | dict.fromkeys(ends, NEVER)
    generations = model.prepare(
        request.prompts,
        checked_options(None if request.max_tokens == -1 else request.max_tokens, **options),
        n=request.n,
        parallel_calls=request.parallel_calls,
        scores_prompts=request.scores_prompts,
    )
    return Job(name, model, generations, request.n)


def _prompt_length(model: Model, request: Request) -> int:
    """Counts a chat's tokens, also where they are too many for the model."""
    _refuse_paths(request)
    options = request.options
    tools = None if options["tool_choice"] == "none" else options.get("tools")
    same = {name: options[name] for name in ("variables", "continue_final_message")}
    return len(model.chat_ids(request.prompts[0], tools=tools, **same))


def _logprobs(job: Job, request: Request) -> int:
    """Counts the log-probabilities that a job has, and those that its prompts will have."""
    if (alternatives := request.options.get("logprobs")) is None:
        return 0
    prompt, _, reply = job.usage()
    return int((reply + prompt * job.n * request.scores_prompts) * (1 + alternatives))


def _check_logprobs(job: Job, request: Request) -> None:
    if _logprobs(job, request) > MOST_LOGPROBS:
        raise Refusal(400, f"a request can have {MOST_LOGPROBS} logprobs at most, with their alternatives")
