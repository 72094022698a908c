"""Quantize a model's float weights, and write a GGUF file that llama.cpp also runs."""

import argparse

from cera_wgpu.llm.checkpoint.quantizing import target_format
from cera_wgpu.llm.loading.files import model_files
from cera_wgpu.llm.saving import save_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a model in f32, f16 or bf16, as for `run`")
    parser.add_argument(
        "out", metavar="OUT", help="the file to write; an older one stays until that is whole"
    )
    parser.add_argument("--to", required=True, metavar="FORMAT", help="such as q8_0, q4_0, q4_k_m or q5_k_m")


def main(args: argparse.Namespace) -> None:
    projector = save_model(model_files(args.source, target_format(args.to)), args.out)
    print("Wrote", args.out, *(["and", projector] if projector else []))
