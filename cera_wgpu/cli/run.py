"""Run a language model: reply to a prompt, or chat."""

import argparse
import io
import sys
from collections.abc import Iterator
from typing import Any

from cera_wgpu import llm
from cera_wgpu.errors import FormatError, LimitError, ShapeError
from cera_wgpu.llm.model import Usage, checked_options

OPTIONS = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", help="a GGUF file, owner/repo:Q4_K_M on the hub, or a safetensors folder or repository")
    add("-p", "--prompt", metavar="TEXT", help="reply to this and exit (default: chat, a line a message)")
    add("--system", metavar="TEXT", help="a system message")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--quantize", metavar="DTYPE", help="quantize float weights while loading, such as q8_0")
    add("--context", type=int, metavar="N", help="tokens in the KV cache (default: up to 8192)")
    add("--precision", choices=("fast", "exact"), default="fast", help="default: fast")
    add("-n", "--max-tokens", type=int, default=512, metavar="N", help="the longest reply (default: 512)")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, the likeliest token")
    add("--top-k", type=int, default=0, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, default=1.0, metavar="P", help="from the likeliest that together reach P")
    add("--min-p", type=float, default=0.0, metavar="P", help="from those at least P times the likeliest")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--stop", action="append", metavar="TEXT", help="end the reply before this; may be repeated")


def main(args: argparse.Namespace) -> int:
    options = {name: getattr(args, name) for name in OPTIONS}
    checked_options(**options)
    if args.raw and (args.prompt is None or args.system is not None):
        raise FormatError("--raw continues a text, so it needs --prompt and takes no --system")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model can write what the terminal cannot encode
    model = llm.load(args.source, args.quantize, args.context, args.precision, args.open_device())
    chats = bool(model._text().chat_template) and not args.raw
    if not chats and (args.prompt is None or args.system is not None):
        raise FormatError("this model has no chat template, so it needs --prompt and takes no --system")

    messages = [] if args.system is None else [{"role": "system", "content": args.system}]
    if args.prompt is None:
        return _chat(model, messages, options)
    messages.append({"role": "user", "content": args.prompt})
    _show(model, model.chat(messages, **options) if chats else model.stream(args.prompt, **options), [])
    return 0


def _chat(model: llm.Model, messages: list[dict[str, str]], options: dict[str, Any]) -> int:
    interactive, status = sys.stdin.isatty(), 0
    if interactive:
        print("Ctrl-C stops a reply, /clear forgets the conversation and /exit leaves.", file=sys.stderr)
    opening = len(messages)
    while True:
        try:
            line = input("> " if interactive else "")
        except EOFError:
            return status
        if line.strip() == "/exit":
            return status
        if line.strip() == "/clear":
            del messages[opening:]
        elif line.strip():
            question, shown = {"role": "user", "content": line}, list[str]()
            try:
                _show(model, model.chat([*messages, question], **options), shown)
            except KeyboardInterrupt:
                if not interactive:
                    raise
            except (LimitError, ShapeError) as error:
                # A message that does not fit the context must not cost the user the conversation.
                print(f"{error}; send a shorter message, or /clear", file=sys.stderr)
                status = int(not interactive)
                continue
            messages += [question, {"role": "assistant", "content": "".join(shown)}]


def _show(model: llm.Model, pieces: Iterator[str], shown: list[str]) -> None:
    try:
        for piece in pieces:
            shown.append(piece)
            print(piece, end="", flush=True)
    finally:
        print(flush=True)
    if model._usage.times:
        print(_report(model._usage, model.context), file=sys.stderr)


def _report(usage: Usage, context: int) -> str:
    """The first new token comes out of the prompt's pass, so it counts toward the prompt's time."""
    first, last, count = usage.times[0], usage.times[-1], len(usage.times)
    prompt_rate = (usage.prompt - usage.reused) / (first - usage.started)
    cached = f" ({usage.reused} cached)" if usage.reused else ""
    report = f"prompt: {usage.prompt} tokens{cached}, {prompt_rate:.1f} tokens/s; reply: {count} tokens"
    if last > first:
        report += f", {(count - 1) / (last - first):.1f} tokens/s"
    if usage.cut_off:
        report += f"; stopped by {'--context' if usage.prompt + count > context else '--max-tokens'}"
    return report
