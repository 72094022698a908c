"""Serve models over HTTP, with OpenAI's and Anthropic's protocols."""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path

from cera_wgpu.cli.loading import add_loading_arguments, options_with_draft
from cera_wgpu.errors import Error, FormatError
from cera_wgpu.io.text import decoded

KEY_VARIABLE = "CERA_WGPU_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_loading_arguments(parser, several=True)
    add = parser.add_argument_group("server").add_argument
    add("--chat-template", metavar="FILE", help="a Jinja template to use in place of the models' own")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8080, help="0 takes a free one (default: 8080)")
    add(
        "--api-key",
        action="append",
        metavar="KEY",
        help=f"what clients must send; repeat it to keep clients apart (default: ${KEY_VARIABLE})",
    )
    add("--allow-no-key", action="store_true", help="let anyone who can reach --host use the models")
    add("--allow-origin", action="append", default=[], metavar="URL", help="a web page that may use them")
    add("--allow-host", action="append", default=[], metavar="NAME", help="a name that clients reach it by")


def main(args: argparse.Namespace) -> None:
    for package in "starlette", "uvicorn", "pydantic", "prometheus_client", "markdown_it":
        if find_spec(package) is None:
            raise Error(f"this needs the {package} package: install cera-wgpu with its [server] extra")
    from cera_wgpu.cli.sharing import served_models
    from cera_wgpu.server.app import application
    from cera_wgpu.server.guards import ANY_HOST, Access, is_loopback
    from cera_wgpu.server.listening import Server, bound, url

    keys = args.api_key or ([os.environ[KEY_VARIABLE]] if KEY_VARIABLE in os.environ else [])
    access = Access(keys, args.allow_origin, args.allow_host + [ANY_HOST] * (not is_loopback(args.host)))
    if not (is_loopback(args.host) or keys or args.allow_no_key):
        raise FormatError(
            f"other machines can reach {args.host!r}, so give --api-key, or else --allow-no-key"
        )
    if not 0 <= args.port < 1 << 16:
        raise FormatError(f"--port must be from 0 to 65535, got {args.port}")
    sources, template = _named(args.source), None
    if args.chat_template is not None:
        template = decoded(Path(args.chat_template).expanduser().read_bytes(), args.chat_template)

    with bound(args.host, args.port) as listener:
        app = application(served_models(sources, options_with_draft(args), template), access)
        ready = f"Serving {', '.join(sources)} at {url(listener)}\nChat at {url(listener).removesuffix('v1')}"
        Server(app, lambda: print(ready, flush=True)).run_on(listener)


def _named(arguments: list[str]) -> dict[str, str]:
    """Returns the sources by name. Without `NAME=`, that is a file's or folder's own, or the repository."""
    sources: dict[str, str] = {}
    for argument in arguments:
        name, _, source = argument.partition("=")
        if os.path.exists(path := os.path.expanduser(argument)):
            name, source = os.path.basename(os.path.abspath(path)), argument
        elif "=" not in argument:
            source = argument
        if not (name and source):
            raise FormatError(f"a model is SOURCE or NAME=SOURCE, got {argument!r}")
        if name in sources:
            raise FormatError(f"two models have the name {name!r}; give each its own, as NAME=SOURCE")
        sources[name] = source
    return sources
