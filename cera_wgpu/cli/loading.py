"""The flags that say how a model is loaded, which `run` and `serve` share."""

import argparse
import sys

from cera_wgpu import llm
from cera_wgpu.cli.info import dawn_hint
from cera_wgpu.errors import FormatError


def add_loading_arguments(parser: argparse.ArgumentParser, several: bool = False) -> None:
    kinds = "a GGUF file, owner/repo:Q4_K_M on the hub, or a safetensors folder or repository"
    if several:
        parser.add_argument("source", nargs="+", metavar="[NAME=]SOURCE", help=kinds)
    else:
        parser.add_argument("source", help=kinds)
    add = parser.add_argument_group("loading").add_argument
    add("--quantize", metavar="DTYPE", help="for float weights, a draft model's too, such as q8_0")
    add("--context", type=int, metavar="N", help="tokens in the KV cache (default: up to 8192)")
    add("--precision", choices=("fast", "exact"), default="fast", help="default: fast")
    add(
        "--cache",
        choices=("f32", "f16", "q8_0"),
        help="the KV cache's format (default: f16, or f32 if exact)",
    )
    add("--draft", metavar="SOURCE", help="guess tokens ahead with `ngram`, or with this smaller model")


def load_model(args: argparse.Namespace) -> llm.Model | llm.EmbeddingModel:
    device = args.open_device()
    if hint := dawn_hint(device):
        print(hint, file=sys.stderr)
    settings = args.quantize, args.context, args.precision, device
    draft = args.draft
    if draft not in (None, "ngram"):
        draft = generating(llm.load(draft, *settings, cache=args.cache))
    return llm.load(args.source, *settings, cache=args.cache, draft=draft)


def generating(model: llm.Model | llm.EmbeddingModel) -> llm.Model:
    if isinstance(model, llm.EmbeddingModel):
        raise FormatError("this is an embedding model, which generates no text")
    return model
