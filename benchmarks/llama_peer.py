"""Models of random weights in real shapes, and llama.cpp's figures for them."""

import json
import os
import string
import subprocess
import time
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from cera_wgpu.formats.table import lookup
from cera_wgpu.tuning.reference import RandomWeights


class Shape(NamedTuple):
    architecture: str
    dtype: str  # q4_k stands for llama.cpp's Q4_K_M mix
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int


SHAPES = {
    "8B": Shape("llama", "q4_0", 32, 4096, 14336, 32, 8, 128, 128256),
    "4B": Shape("qwen3", "q4_k", 36, 2560, 9728, 32, 8, 128, 151936),
    "1B": Shape("llama", "q4_0", 16, 2048, 8192, 32, 8, 64, 128256),
    "0.6B": Shape("qwen3", "q8_0", 28, 1024, 3072, 16, 8, 128, 151936),
}
COLD = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}  # drivers compile every kernel


def _matrices(shape: Shape) -> dict[str, tuple[str, int, int]]:
    """The dtype, the rows and the columns of each. Qwen3's output shares the embedding's matrix."""
    width, hidden, dtype = shape.width, shape.hidden, shape.dtype
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    finer, eighth = "q6_k" if dtype == "q4_k" else dtype, shape.layers // 8
    matrices = {"token_embd": (finer, shape.vocabulary, width)}
    if shape.architecture == "llama":
        matrices["output"] = matrices["token_embd"]
    for i in range(shape.layers):
        favoured = finer if i < eighth or i >= 7 * shape.layers // 8 or (i - eighth) % 3 == 2 else dtype
        layer = {
            "attn_q": (dtype, queries, width),
            "attn_k": (dtype, keys, width),
            "attn_v": (favoured, keys, width),
        }
        layer |= {"attn_output": (dtype, width, queries), "ffn_down": (favoured, width, hidden)}
        layer |= dict.fromkeys(("ffn_gate", "ffn_up"), (dtype, hidden, width))
        matrices |= {f"blk.{i}.{name}": matrix for name, matrix in layer.items()}
    return matrices


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """SentencePiece's special and byte tokens, and then short strings, the shortest first."""
    letters = "▁" + string.ascii_letters + string.digits + '.,:"{}[]'
    words = ("".join(word) for length in (1, 2, 3) for word in product(letters, repeat=length))
    writer.add_tokenizer_model("llama")
    writer.add_token_list(
        ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *islice(words, size - 259)]
    )
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * (size - 259))


def write(shape: Shape, path: Path, vocabulary: bool = False) -> None:
    @cache
    def blocks(dtype: str, rows: int, k: int) -> NDArray[np.uint8]:
        return RandomWeights(lookup(dtype), (rows, k), rms=shape.width**-0.5).blocks.reshape(rows, -1)

    writer = gguf.GGUFWriter(path, shape.architecture)
    writer.add_block_count(shape.layers)
    writer.add_context_length(32768)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500000)
    writer.add_vocab_size(shape.vocabulary)
    _add_vocabulary(writer, shape.vocabulary) if vocabulary else writer.add_tokenizer_model("no_vocab")
    for name, matrix in _matrices(shape).items():
        writer.add_tensor(
            f"{name}.weight", blocks(*matrix), raw_dtype=gguf.GGMLQuantizationType[matrix[0].upper()]
        )
    norms = {"attn": shape.width, "ffn": shape.width}
    norms |= dict.fromkeys(("attn_q", "attn_k"), shape.head_size) if shape.architecture == "qwen3" else {}
    sizes = {f"blk.{i}.{name}": size for i in range(shape.layers) for name, size in norms.items()}
    for name, size in (sizes | {"output": shape.width}).items():
        writer.add_tensor(f"{name}_norm.weight", np.ones(size, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _llama(program: str, path: Path, options: Mapping[str, Any], environment: Mapping[str, str] = {}) -> str:
    command = [f"{os.environ['LLAMA_CPP_PREFIX']}/bin/{program}", "-m", str(path), "-fa", "1", "-ngl", "99"]
    command += [str(word) for option in options.items() for word in option if word is not None]
    return subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True, check=True
    ).stdout


def llama_bench(
    path: Path, prompts: Sequence[int], new: int, depths: Sequence[int], repetitions: int
) -> dict[tuple[int, int, int], float]:
    """The best tokens/s of the repetitions, by (prompt, new tokens, depth)."""
    options = {"-p": ",".join(map(str, prompts)), "-n": new, "-r": repetitions, "-o": "json"}
    results = json.loads(_llama("llama-bench", path, options | {"-d": ",".join(map(str, depths))}))
    return {(r["n_prompt"], r["n_gen"], r["n_depth"]): float(max(r["samples_ts"])) for r in results}


def llama_batches(path: Path, counts: Sequence[int], prompt: int, new: int) -> dict[int, float]:
    """The better of two runs' tokens/s while decoding, by the number of sequences."""
    options = {
        "-npp": prompt,
        "-ntg": new,
        "-npl": ",".join(map(str, [*counts] * 2)),
        "--output-format": "jsonl",
    }
    lines = _llama(
        "llama-batched-bench", path, options | {"-c": max(counts) * (prompt + new + 64)}
    ).splitlines()
    results = [json.loads(line) for line in lines if line.startswith("{")]
    return {count: max(r["speed_tg"] for r in results if r["pl"] == count) for count in counts}


def llama_start(path: Path) -> float:
    """Seconds from the start of a process to its end after a prompt of 32 tokens."""
    start = time.perf_counter()
    _llama("llama-bench", path, {"-p": 32, "-n": 0, "-r": 1, "--no-warmup": None}, COLD)
    return time.perf_counter() - start
