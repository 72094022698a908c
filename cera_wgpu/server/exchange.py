"""One request, from its admission to its last byte."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cera_wgpu.server.errors import Refusal, refusal
from cera_wgpu.server.metrics import Metrics
from cera_wgpu.server.requests import read_body

MOST_REQUESTS = 512  # that are being read, prepared or answered
CLIENT_LEFT = 499  # only in the metrics
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]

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
    """Admits a request, reads its body, and runs its path's handler for as long as the client stays."""

    def __init__(self, handlers: Mapping[str, Handler], metrics: Metrics) -> None:
        self._handlers, self._metrics, self._requests = handlers, metrics, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, status = Exchange(scope, receive, send), CLIENT_LEFT
        self._requests += 1
        try:
            if self._requests > MOST_REQUESTS:
                raise Refusal(503, f"the server has {MOST_REQUESTS} requests already; try again later")
            body = await read_body(Request(scope, receive))
            # Once the body is read, the only message left is that the client has gone.
            work = asyncio.ensure_future(self._handlers[scope["path"]](body, exchange))
            gone = asyncio.ensure_future(receive())
            try:
                await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            finally:
                work.cancel()
                gone.cancel()
            if work.done():
                work.result()
                status = 200
        except asyncio.CancelledError:  # by uvicorn, which would log a traceback and cut the connection
            status = 503
            await exchange.refuse(Refusal(status, "the server is shutting down"))
        except Exception as error:
            status = (refused := refusal(error)).status
            await exchange.refuse(refused)
        finally:
            self._requests -= 1
            self._metrics.requests.labels(status).inc()
