"""Serve a language model over HTTP, with OpenAI's protocol."""

import argparse
import os
from importlib.util import find_spec

from cera_wgpu.cli.loading import add_loading_arguments, load_model
from cera_wgpu.errors import Error, FormatError

KEY_VARIABLE = "CERA_WGPU_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_loading_arguments(parser)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8080, help="0 takes a free one (default: 8080)")
    add("--api-key", metavar="KEY", help=f"what clients must send (default: ${KEY_VARIABLE})")
    add("--allow-no-key", action="store_true", help="let anyone who can reach --host use the model")
    add("--allow-origin", action="append", default=[], metavar="URL", help="a web page that may use it")


def main(args: argparse.Namespace) -> None:
    for package in "starlette", "uvicorn", "pydantic", "prometheus_client":
        if find_spec(package) is None:
            raise Error(f"this needs the {package} package: install cera-wgpu with its [server] extra")
    from cera_wgpu.server.guards import Access, is_loopback
    from cera_wgpu.server.listening import Server, bound, url

    key = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise FormatError(f"the key (--api-key or {KEY_VARIABLE}) must be printable ASCII, and not empty")
    if not (is_loopback(args.host) or key or args.allow_no_key):
        raise FormatError(
            f"other machines can reach {args.host!r}, so give --api-key, or else --allow-no-key"
        )
    if not 0 <= args.port < 1 << 16:
        raise FormatError(f"--port must be from 0 to 65535, got {args.port}")
    origins = [origin.rstrip("/").lower() for origin in args.allow_origin]
    if wrong := [origin for origin in origins if "://" not in origin]:
        raise FormatError(f"--allow-origin takes an origin such as http://localhost:3000, got {wrong[0]!r}")

    with bound(args.host, args.port) as listener:
        name = os.path.basename(os.path.abspath(args.source)) if os.path.exists(args.source) else args.source
        access = Access(key, is_loopback(args.host), origins)
        ready = f"Serving {name} at {url(listener)}"
        Server(load_model(args), name, access, lambda: print(ready, flush=True)).run_on(listener)
