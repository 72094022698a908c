"""What /metrics reports. Nothing here is updated for each token."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cera_wgpu.llm import Model
from cera_wgpu.server.guards import route_path

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
CLIENT_LEFT = 499
POLLED = {"/health", "/metrics", "/markdown"}  # their successes would drown the count of all others
_STATUS = "cera_wgpu.status"


class Metrics:
    def __init__(self, models: Callable[[], Iterable[Model]]) -> None:
        """`models` gives those that are loaded, whose figures are summed."""
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("cera_requests", "Requests, by their outcome", ["status"], registry=registry)
        self.prompt_tokens = Counter("cera_prompt_tokens", "Tokens in prompts", registry=registry)
        self.cached_tokens = Counter("cera_cached_tokens", "Those that the cache had", registry=registry)
        self.reply_tokens = Counter("cera_reply_tokens", "Tokens in replies", registry=registry)
        self.first_token = Histogram(
            "cera_first_token_seconds", "Time to a reply's first token", buckets=SECONDS, registry=registry
        )
        self.reply = Histogram("cera_reply_seconds", "Time to its last", buckets=SECONDS, registry=registry)

        def gauge(name: str, meaning: str, of: Callable[[Model], int]) -> None:
            Gauge(name, meaning, registry=registry).set_function(lambda: sum(map(of, models())))

        gauge("cera_sequences", "Replies that run or wait", lambda m: m.load.running + m.load.waiting)
        gauge("cera_cache_pages_used", "Pages that replies hold", lambda m: m.load.pages_used)
        gauge("cera_cache_pages", "Pages of the KV cache", lambda m: m.load.pages)


@dataclass
class CountRequests:
    """The middleware that counts each request by its status, whoever answers it."""

    app: ASGIApp
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)

        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start":
                count_as(scope, message["status"])
            await send(message)

        scope[_STATUS] = status = [500]
        try:
            await self.app(scope, receive, noting)
        finally:
            if status != [200] or route_path(scope) not in POLLED:
                self.metrics.requests.labels(*status).inc()


def count_as(scope: Scope, status: int | None) -> None:
    """Sets a request's outcome, for a stream that fails after its 200. None says that the client left."""
    scope[_STATUS][0] = status or CLIENT_LEFT
