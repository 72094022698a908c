"""Run a language model: reply to a prompt, or chat."""

import argparse
import io
import json
import sys
from pathlib import Path
from typing import Any

from cera_wgpu.cli.chatting import Chat, user_message
from cera_wgpu.cli.loading import add_loading_arguments, generating, load_model
from cera_wgpu.cli.showing import show
from cera_wgpu.errors import FormatError, LimitError
from cera_wgpu.io.text import decoded
from cera_wgpu.llm.options import Options, checked_options
from cera_wgpu.llm.vision.decoding import file_bytes, picture


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-p", "--prompt", metavar="TEXT", help="the same as PROMPT")
    add(
        "--file", action="append", default=[], metavar="PATH", help="a document before the prompt; - is stdin"
    )
    add(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="an image before the prompt; may be repeated",
    )
    add("--system", metavar="TEXT", help="a system message")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--variable", action="append", type=_pair, metavar="NAME=VALUE", help="such as enable_thinking=false")
    add_loading_arguments(parser)
    # With nargs="?", argparse would not find it after a flag.
    add("text", metavar="[PROMPT]", help="reply to this and exit (default: chat)").required = False

    add = parser.add_argument_group(
        "sampling (by default, as the model's files recommend)", argument_default=argparse.SUPPRESS
    ).add_argument
    add(
        "--temperature",
        type=float,
        metavar="T",
        help="0 takes the likeliest token, as it does if they name none",
    )
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="from the likeliest that together reach P")
    add("--min-p", type=float, metavar="P", help="from those at least P times the likeliest")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--repetition-penalty", type=float, metavar="X", help="above 1, avoids tokens that have occurred")
    add("--presence-penalty", type=float, metavar="X", help="taken from a token that the reply has")
    add("--frequency-penalty", type=float, metavar="X", help="taken from it for each time")
    add("--logit-bias", action="append", type=_pair, metavar="ID=X", help="added to that token's logit")

    add = parser.add_argument_group("reply", argument_default=argparse.SUPPRESS).add_argument
    add("-n", "--max-tokens", type=int, default=512, metavar="N", help="the longest reply (default: 512)")
    add("--stop", action="append", metavar="TEXT", help="end the reply before this; may be repeated")
    add("--schema", metavar="PATH", help="a JSON Schema that the reply keeps to")
    add("--regex", metavar="PATTERN", help="a regular expression that it matches")
    add("--tools", metavar="PATH", help="a JSON list of tools; each call is printed as a line of JSON")
    add("--tool-choice", metavar="NAME", help="auto, none, required, or a tool's name")
    add("--logprobs", type=int, metavar="N", help="list each token's log-probability, and N alternatives")


def main(args: argparse.Namespace) -> int:
    if args.text is not None:
        if args.prompt is not None:
            raise FormatError(
                f"there are two prompts, {args.prompt!r:.40} and {args.text!r:.40}; give one in quotes"
            )
        args.prompt = args.text
    given = _options(args)
    checked_options(args.max_tokens, **{"temperature": 0.0, **given})  # before the model is loaded
    documents = [_read(path) for path in args.file]
    images = [_image(path) for path in args.image]
    if images and args.raw:
        raise FormatError("--raw continues a text, so it takes no --image")
    once = args.prompt is not None or "-" in args.file or (args.raw and bool(documents))
    if args.raw and (not once or args.system is not None):
        raise FormatError("--raw continues a text, so it needs --prompt and takes no --system")
    if not once and sys.stdin is None:
        raise FormatError("standard input is closed, so there is nothing to reply to; give --prompt")
    for stream in sys.stdout, sys.stderr:  # on Windows, a redirected one has the locale's code page
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="replace")

    if args.loras[1:]:
        raise FormatError("run takes one --lora; serve takes several")
    model = generating(load_model(args))
    given["lora"] = next(iter(model.adapters), None)
    options = checked_options(args.max_tokens, **{"temperature": 0.0, **model.recommended_sampling, **given})
    chats = bool(model.prompter.needed_tokenizer().chat_template) and not args.raw
    if not chats and (not once or args.system is not None):
        raise FormatError("this model has no chat template, so it needs --prompt and takes no --system")
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    if images:  # a model that cannot see says so now, and not after the first message has been typed
        model.chat_ids([user_message("", images)])
    if not once:
        return Chat(model, options, system, documents, images).run()
    text = "\n\n".join(documents + ([] if args.prompt is None else [args.prompt]))
    if chats:
        show(model, model.prompter.chat([*system, user_message(text, images)], options), options, [])
    else:
        options.refuse_chat_options()
        show(model, model.prompter.plain(text, options), options, [])
    return 0


def _image(path: str) -> bytes:
    """Reads and checks an image before the model is loaded, which can take minutes."""
    data = file_bytes(path)
    try:
        picture(data)
    except (FormatError, LimitError) as error:
        raise type(error)(f"{path:.300}: {error}") from None
    return data


def _pair(text: str) -> tuple[str, Any]:
    """A value is JSON, or else a string."""
    name, found, value = text.partition("=")
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} has no =")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def _options(args: argparse.Namespace) -> dict[str, Any]:
    names = {"temperature", *Options.__annotations__}
    given = {name: value for name, value in vars(args).items() if name in names}
    for name in given.keys() & {"schema", "tools"}:
        try:
            given[name] = json.loads(_read(given[name]))
        except (json.JSONDecodeError, RecursionError) as error:
            raise FormatError(f"{given[name]} is not JSON: {error}") from None
    given["logit_bias"] = {int(id) if id.isdecimal() else id: x for id, x in given.get("logit_bias", ())}
    if given.get("tool_choice", "auto") not in ("auto", "none", "required"):
        given["tool_choice"] = {"type": "function", "function": {"name": args.tool_choice}}
    return given | {"variables": dict(args.variable or ())}


def _read(path: str) -> str:
    if path != "-":
        return decoded(Path(path).expanduser().read_bytes(), path)
    if sys.stdin is None:
        raise FormatError("standard input is closed, so there is no document to read from it")
    return decoded(sys.stdin.buffer.read(), "standard input")
