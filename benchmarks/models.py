"""Models of random Q4_0 weights in real shapes, and llama-bench's figures for them."""

import json
import os
import subprocess
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from cera_wgpu.formats.table import lookup
from cera_wgpu.tuning.reference import RandomWeights


class Shape(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int


SHAPES = {"1B": Shape(16, 2048, 8192, 32, 8, 128256), "8B": Shape(32, 4096, 14336, 32, 8, 128256)}


def write(shape: Shape, path: Path) -> None:
    @cache
    def blocks(rows: int, k: int) -> NDArray[np.uint8]:
        return RandomWeights(lookup("q4_0"), (rows, k), rms=shape.width**-0.5).blocks.reshape(rows, -1)

    width, hidden, kv = shape.width, shape.hidden, shape.width // shape.heads * shape.kv_heads
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(shape.layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500000)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("no_vocab")
    layer = {"attn_q": (width, width), "attn_k": (kv, width), "attn_v": (kv, width)}
    layer |= {"attn_output": (width, width), "ffn_down": (width, hidden)}
    layer |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width)}
    matrices = dict.fromkeys(("token_embd", "output"), (shape.vocabulary, width))
    matrices |= {f"blk.{i}.{name}": size for i in range(shape.layers) for name, size in layer.items()}
    for name, size in matrices.items():
        writer.add_tensor(f"{name}.weight", blocks(*size), raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    for name in ["output", *(f"blk.{i}.{part}" for i in range(shape.layers) for part in ("attn", "ffn"))]:
        writer.add_tensor(f"{name}_norm.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_bench(
    path: Path, test: tuple[int, int, int], repetitions: int, environment: Mapping[str, str]
) -> float:
    """The best tokens/s of the repetitions, for (prompt, new tokens, depth)."""
    options = dict(zip(("-p", "-n", "-d"), test)) | {"-r": repetitions * (3 if test[0] else 1)}
    command: list[Any] = [Path(os.environ["LLAMA_CPP_PREFIX"]) / "bin/llama-bench", "-m", path]
    command += ["-fa", "1", "-ngl", "99", "-o", "json", *(str(word) for o in options.items() for word in o)]
    (result,) = json.loads(subprocess.check_output(command, env={**os.environ, **environment}))
    return float(max(result["samples_ts"]))
