"""The flags that say how a model is loaded, which `run`, `serve` and `inspect` share."""

import argparse
import os
import sys
from typing import Any

from cera_wgpu import llm
from cera_wgpu.cli.info import dawn_hint
from cera_wgpu.errors import FormatError
from cera_wgpu.llm.loading import sizes
from cera_wgpu.llm.loading.files import model_files
from cera_wgpu.llm.loading.placement import SHORTEST_DEFAULT_CONTEXT


def add_loading_arguments(parser: argparse.ArgumentParser, several: bool = False) -> None:
    kinds = "a GGUF file, owner/repo:Q4_K_M on the hub, or a safetensors folder or repository"
    if several:
        parser.add_argument("source", nargs="+", metavar="[NAME=]SOURCE", help=kinds)
    else:
        parser.add_argument("source", help=kinds)
    add = parser.add_argument_group("loading").add_argument
    add("--quantize", metavar="DTYPE", help="for float weights, also those of a draft model, such as q8_0")
    add("--context", type=int, metavar="N", help="tokens in the KV cache (default: as trained, or what fits)")
    add("--memory", metavar="SIZE", help="the most to take of each GPU, such as 6GiB (default: what is free)")
    add("--precision", choices=("fast", "exact"), default="fast", help="default: fast")
    add(
        "--cache",
        choices=("f32", "f16", "q8_0"),
        help="the KV cache's format (default: f16, or f32 if exact)",
    )
    add(
        "--draft",
        metavar="SOURCE",
        help="guess tokens ahead with `ngram`, with `mtp`, or with this smaller model",
    )
    add("--projector", metavar="PATH", help="a GGUF's mmproj file (default: the one beside it), or `none`")
    add(
        "--lora",
        action="append",
        default=[],
        dest="loras",
        metavar="[NAME=]PATH",
        help="a LoRA adapter; `serve` takes several with names, and lists each as a model",
    )


def _adapters(arguments: list[str]) -> str | dict[str, str] | None:
    """Returns `load`'s argument. A path that exists can have an = in it."""
    plain = [text for text in arguments if "=" not in text or os.path.exists(os.path.expanduser(text))]
    if plain and arguments[1:]:
        raise FormatError(f"with several adapters, each needs a name, as in --lora NAME={plain[0]}")
    named = {name: path for name, _, path in (text.partition("=") for text in arguments)}
    if len(named) < len(arguments):
        raise FormatError("two adapters have the same name")
    return plain[0] if plain else named or None


def loading_options(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the arguments of `load` and `plan` that the flags give, but for the source and the draft."""
    options = {name: getattr(args, name) for name in ("quantize", "context", "precision", "cache")}
    memory = None if args.memory is None else sizes.parsed(args.memory)
    options["projector"] = False if args.projector == "none" else args.projector
    options["lora"] = _adapters(args.loras)
    return options | {"memory": memory, "device": args.open_devices()}


def options_with_draft(args: argparse.Namespace) -> dict[str, Any]:
    """Loads the draft model, if there is one, and returns all arguments of `load` but the source."""
    options, draft = loading_options(args), args.draft
    if hint := dawn_hint(options["device"][0]):
        print(hint, file=sys.stderr)
    if draft not in (None, "ngram", "mtp"):
        # A short context leaves the memory to the larger model.
        own = {"device": options["device"][0], "context": args.context or SHORTEST_DEFAULT_CONTEXT}
        own |= {"projector": False, "lora": None}
        if args.quantize and _is_quantized(draft):
            own["quantize"] = None
        draft = generating(llm.load(draft, **options | own))
        if options["memory"]:
            options["memory"] = max(options["memory"] - draft.plan.device_bytes[0], 1)
    return options | {"draft": draft}


def load_model(args: argparse.Namespace) -> llm.Model | llm.EmbeddingModel:
    return llm.load(args.source, **options_with_draft(args))


def _is_quantized(source: str) -> bool:
    tensors = model_files(source, projector=False).checkpoint.tensors
    return any(entry.format.quantized for entry in tensors.values())


def generating(model: llm.Model | llm.EmbeddingModel) -> llm.Model:
    if isinstance(model, llm.EmbeddingModel):
        raise FormatError("this is an embedding model or a reranker, which generates no text")
    return model
