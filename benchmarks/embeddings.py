"""`model.embed` in MiniLM's shape and "fast" precision, beside eager PyTorch on CUDA in f32 with TF32 off.

python benchmarks/embeddings.py [--texts 256] [--tokens 128]

The weights are random. Both sides start from ids on the host, and end with the vectors there.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tensor_ops import PEER, Row, timed_row

import cera_wgpu as cw

LAYERS, WIDTH, HIDDEN, HEADS, VOCABULARY, POSITIONS = 6, 384, 1536, 12, 30522, 512
BOUND = 2e-2  # of the relative error


def random_weights() -> dict[str, np.ndarray]:
    shapes = {
        "token_embd": (VOCABULARY, WIDTH),
        "position_embd": (POSITIONS, WIDTH),
        "token_types": (2, WIDTH),
    }
    layer = {f"attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
    layer |= {"ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
    layer |= {"attn_output_norm": (WIDTH,), "layer_output_norm": (WIDTH,)}
    biased = {"token_embd_norm": (WIDTH,)} | {
        f"blk.{i}.{k}": v for i in range(LAYERS) for k, v in layer.items()
    }
    rng = np.random.default_rng(0)
    weights = {f"{k}.weight": rng.normal(len(v) == 1, 0.04, v) for k, v in (shapes | biased).items()}
    weights |= {f"{k}.bias": rng.normal(0, 0.04, v[0]) for k, v in biased.items()}
    return {name: values.astype(np.float32) for name, values in weights.items()}


def our_model(weights: dict[str, np.ndarray]) -> cw.llm.Model:
    sizes = {"block_count": LAYERS, "embedding_length": WIDTH, "feed_forward_length": HIDDEN}
    sizes |= {
        "context_length": POSITIONS,
        "attention.head_count": HEADS,
        "attention.layer_norm_epsilon": 1e-12,
    }
    with tempfile.TemporaryDirectory() as folder:
        metadata = {"general.architecture": "bert"} | {f"bert.{key}": value for key, value in sizes.items()}
        cw.save_gguf(f"{folder}/bert.gguf", weights, metadata)
        return cw.llm.load(f"{folder}/bert.gguf")


def torch_embed(w: dict[str, torch.Tensor], ids: np.ndarray) -> np.ndarray:
    def dense(x: torch.Tensor, name: str) -> torch.Tensor:
        return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        return F.layer_norm(x, (WIDTH,), w[f"{name}.weight"], w[f"{name}.bias"], 1e-12)

    x = F.embedding(torch.from_numpy(ids).to(PEER), w["token_embd.weight"])
    x = norm(x + w["position_embd.weight"][: ids.shape[1]] + w["token_types.weight"][0], "token_embd_norm")
    for block in (f"blk.{i}" for i in range(LAYERS)):
        q, k, v = (dense(x, f"{block}.attn_{n}").unflatten(-1, (HEADS, -1)).transpose(1, 2) for n in "qkv")
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = norm(x + dense(attended, f"{block}.attn_output"), f"{block}.attn_output_norm")
        x = x + dense(F.gelu(dense(x, f"{block}.ffn_up")), f"{block}.ffn_down")
        x = norm(x, f"{block}.layer_output_norm")
    return F.normalize(x.mean(1)).cpu().numpy()


def seconds_of(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def row(texts: int = 256, tokens: int = 128) -> Row:
    weights, ids = random_weights(), np.random.default_rng(1).integers(0, VOCABULARY, (texts, tokens))
    model, on_peer = our_model(weights), {name: torch.from_numpy(w).to(PEER) for name, w in weights.items()}
    calls = (lambda: model.embed(ids)), (lambda: torch_embed(on_peer, ids))
    ours, theirs = (call() for call in calls)
    turns = [tuple(map(seconds_of, calls)) for _ in range(60 if PEER == "cuda" else 1)]
    first, second = zip(*turns[-20:])  # the rest brings the GPU up to its clock
    error = float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
    return timed_row("MiniLM", ids.shape, (median(first), median(second)), error) | {
        "correct": error <= BOUND
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=128)
    print(json.dumps(result := row(**vars(parser.parse_args()))))
    raise SystemExit(0 if result["correct"] else "wrong result")
