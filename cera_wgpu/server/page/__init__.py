"""The chat page at `/`. Its files hold nothing secret, so they need no key; what it then asks for does."""

from importlib.resources import files
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types markdown"
)
_HEADERS = {
    "content-security-policy": POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}
# Not from `mimetypes`, which on Windows can say that a script is plain text, and a browser then refuses it.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

FILES = {
    "/" if file.name == "index.html" else f"/page/{file.name}": file
    for file in files(__name__).joinpath("static").iterdir()
    if PurePath(file.name).suffix in _TYPES
}


def routes() -> list[Route]:
    """Returns a route for each file. They name each other by relative URLs, to work under any prefix."""
    return [
        _route(path, file.read_bytes(), _TYPES[PurePath(file.name).suffix]) for path, file in FILES.items()
    ]


def _route(path: str, content: bytes, media_type: str) -> Route:
    async def respond(request: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return Route(path, respond)
