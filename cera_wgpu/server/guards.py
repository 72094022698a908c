"""Who may use the server: the keys, and the checks that keep web pages out."""

import hmac
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from cera_wgpu.errors import FormatError
from cera_wgpu.server.clients import Client
from cera_wgpu.server.errors import Refusal

NEEDS_NO_KEY = re.compile(r"/health|/|/page/.*")  # the chat page asks for the key itself
ANY_HOST = "*"
_CLIENT = "cera_wgpu.client"


class Access:
    """Checks its arguments, so that a wrong one is an error before a model is loaded."""

    def __init__(self, keys: Collection[str], origins: Collection[str], hosts: Collection[str]) -> None:
        if any(isinstance(given, str) for given in (keys, origins, hosts)):
            raise FormatError("api_keys, allow_origins and allow_hosts each take a list of strings")
        if not all(key and key.isascii() and key.isprintable() and key == key.strip() for key in keys):
            raise FormatError("an API key must be printable ASCII, and not empty")
        if wrong := [origin for origin in origins if "://" not in origin]:
            raise FormatError(
                f"--allow-origin takes an origin such as http://localhost:3000, got {wrong[0]!r}"
            )
        if wrong := [host for host in hosts if not host or "/" in host]:
            raise FormatError(f"--allow-host takes a name such as host.docker.internal, got {wrong[0]!r}")
        self._origins = [origin.rstrip("/").lower() for origin in origins]
        self._hosts, logged = set(map(_host_name, hosts)), set[str]()
        self._clients = {key.encode(): Client(logged) for key in keys}
        self._anyone = None if keys else Client(logged)

    def middleware(self, response: Callable[[Scope, Refusal], Response]) -> list[Middleware]:
        """A browser asks for permission without the key, so that is answered before the key's check."""
        return [
            Middleware(_Guard, self._check_browser, response),
            Middleware(CORSMiddleware, allow_origins=self._origins, allow_methods=["*"], allow_headers=["*"]),
            Middleware(_Guard, self._check_key, response),
        ]

    def _check_browser(self, scope: Scope, headers: Headers) -> Refusal | None:
        # A page whose own name is made to lead here sends no foreign Origin, but it sends that name as Host.
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        is_ours = is_loopback(name := _host_name(host)) or name in self._hosts
        address, _ = scope.get("server") or ("", None)
        if is_loopback(address) and not (is_ours or ANY_HOST in self._hosts):
            return Refusal(403, f"this server does not answer to the Host {name!r:.80}; see --allow-host")
        if origin is None or origin in self._origins:
            return None
        if origin.partition("://")[2] == host and (is_ours or _is_address(name) or self._clients):
            return None  # the server's own page
        return Refusal(403, "web pages of this Origin may not use this server; see --allow-origin")

    def _check_key(self, scope: Scope, headers: Headers) -> Refusal | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        client = self._anyone
        for given in headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else "":
            for key, owner in self._clients.items():
                if hmac.compare_digest(given.encode("latin-1"), key):
                    client = owner
        scope[_CLIENT] = client
        if client or NEEDS_NO_KEY.fullmatch(route_path(scope)):
            return None
        message = "this needs the server's key, as `Authorization: Bearer KEY` or `X-Api-Key: KEY`"
        return Refusal(401, message, code="invalid_api_key")


@dataclass
class _Guard:
    app: ASGIApp
    check: Callable[[Scope, Headers], Refusal | None]
    response: Callable[[Scope, Refusal], Response]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self.check(scope, Headers(scope=scope)) if scope["type"] == "http" else None
        await (self.response(scope, refusal) if refusal else self.app)(scope, receive, send)


def client_of(scope: Scope) -> Client:
    client: Client = scope[_CLIENT]
    return client


def route_path(scope: Scope) -> str:
    """Returns a request's path within the application, wherever that is mounted."""
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def is_loopback(host: str) -> bool:
    return ip_address(host).is_loopback if _is_address(host) else host.lower() == "localhost"


def _is_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


def _host_name(host: str) -> str:
    """Returns a Host header without its port."""
    return (
        host if _is_address(host) else re.sub(r":\d+$", "", host.lower()).removeprefix("[").removesuffix("]")
    )
