"""Who may use the server: the key, and the checks that keep web pages out."""

import hmac
import re
from collections.abc import Collection
from dataclasses import dataclass
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from cera_wgpu.server.errors import Refusal


@dataclass(frozen=True, repr=False)
class Access:
    key: str | None = None
    loopback: bool = True  # the server listens only on this machine
    origins: Collection[str] = ()  # of the web pages that may use it

    def middleware(self) -> list[Middleware]:
        """A browser asks for permission without the key, so that is answered before the key's check."""
        return [
            Middleware(_Browsers, self),
            Middleware(
                CORSMiddleware, allow_origins=[*self.origins], allow_methods=["*"], allow_headers=["*"]
            ),
            Middleware(_Key, self),
        ]


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass
class _Guard:
    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self.check(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self.app)(scope, receive, send)

    def check(self, path: str, headers: Headers) -> Refusal | None:
        raise NotImplementedError


class _Browsers(_Guard):
    def check(self, path: str, headers: Headers) -> Refusal | None:
        # A page whose own name is made to lead here sends no foreign Origin, but it sends that name as Host.
        host = re.sub(r":\d+$", "", headers.get("host", "")).removeprefix("[").removesuffix("]")
        if self.access.loopback and not is_loopback(host):
            return Refusal(403, "this server answers only to localhost and loopback addresses as its Host")
        if "origin" in headers and headers["origin"] not in self.access.origins:
            return Refusal(403, "web pages of this Origin may not use this server; see --allow-origin")
        return None


class _Key(_Guard):
    def check(self, path: str, headers: Headers) -> Refusal | None:
        if self.access.key is None or path == "/health":
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        if hmac.compare_digest(given.encode("latin-1"), self.access.key.encode()):
            return None
        return Refusal(
            401, "this needs the server's key, as `Authorization: Bearer KEY`", code="invalid_api_key"
        )
