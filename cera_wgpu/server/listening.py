"""Runs the routes on a socket."""

import socket
import sys
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from cera_wgpu.errors import Error

GRACE_SECONDS = 30  # for running replies, after SIGTERM or Ctrl-C
# The thread that feeds the GPU lets go of the GIL in every call of the driver. While another thread computes
# in Python, it waits this long to get it back each time, and the default is 5 ms.
SWITCH_SECONDS = 1e-4


def bound(host: str, port: int) -> socket.socket:
    """Returns a socket that has its port, so that a port in use is an error before a model is loaded."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, OverflowError, UnicodeError) as error:
        raise Error(f"cannot listen on {host}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, ready: Callable[[], object]) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        super().__init__(config)
        self._ready = ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._ready()

    def run_on(self, listener: socket.socket) -> None:
        before = sys.getswitchinterval()
        sys.setswitchinterval(SWITCH_SECONDS)
        try:
            self.run([listener])
        finally:
            sys.setswitchinterval(before)
