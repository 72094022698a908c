"""One request, from its admission to its last byte."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cera_wgpu.server.clients import Client
from cera_wgpu.server.errors import ErrorShape, Refusal, refusal
from cera_wgpu.server.guards import client_of
from cera_wgpu.server.metrics import count_as

MOST_REQUESTS = 512  # that are being read, prepared or answered
LARGEST_BODY = 8 << 20
BODY_SECONDS = 60
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]

Handler = Callable[["Exchange"], Awaitable[None]]


class Exchange:
    """A request's client and body, and the way to answer it."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self.client: Client = client_of(scope)
        self.body = b""
        self._error_events: Callable[[Refusal], bytes] | None = None  # once a stream has begun
        self.is_answered = False

    async def respond(self, json: bytes) -> None:
        self.is_answered = True
        await Response(json, media_type="application/json")(self._scope, self._receive, self._send)

    async def stream(
        self, events: bytes, error_events: Callable[[Refusal], bytes], last: bool = False
    ) -> None:
        """Sends events. `error_events` writes those that end the stream if the request fails later."""
        if not self._error_events:
            self._error_events = error_events
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self.is_answered = last
        await self._send({"type": "http.response.body", "body": events, "more_body": not last})

    async def refuse(self, error: Refusal, shape: ErrorShape) -> None:
        count_as(self._scope, error.status)
        if self._error_events:
            await self.stream(self._error_events(error), self._error_events, last=True)
        else:
            await error.response(shape)(self._scope, self._receive, self._send)


class Endpoint:
    """Admits a request, reads its body, and runs its handler for as long as the client stays."""

    def __init__(self, handler: Handler, shape: ErrorShape, admitted: set[Exchange]) -> None:
        """All the endpoints of a server share `admitted`."""
        self._handler, self._shape, self._admitted = handler, shape, admitted

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._admitted.add(exchange := Exchange(scope, receive, send))
        try:
            if len(self._admitted) > MOST_REQUESTS:
                raise Refusal(503, f"the server has {MOST_REQUESTS} requests already; try again later")
            exchange.body = await _read_body(Request(scope, receive))
            # Once the body is read, the only message left is that the client has gone.
            work, gone = asyncio.ensure_future(self._handler(exchange)), asyncio.ensure_future(receive())
            try:
                await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            finally:
                work.cancel()
                gone.cancel()
            if work.done():
                work.result()
            elif not exchange.is_answered:
                count_as(scope, None)
        except asyncio.CancelledError:  # by uvicorn, which would log a traceback and cut the connection
            await exchange.refuse(Refusal(503, "the server is shutting down"), self._shape)
        except Exception as error:
            await exchange.refuse(refusal(error), self._shape)
        finally:
            self._admitted.remove(exchange)


async def _read_body(request: Request) -> bytes:
    too_large = Refusal(413, f"a request's body can have {LARGEST_BODY} bytes at most")
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > LARGEST_BODY:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"the request's body did not arrive within {BODY_SECONDS} s") from None
    return bytes(body)
