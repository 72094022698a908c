"""Encoding an image with Gemma 3's vision tower in "fast" precision, beside eager PyTorch on CUDA in f16.

python benchmarks/vision.py [--layers 27] [--size 896] [--profile] [--tune SECONDS]

The weights are random, in f16. Both sides start from the pixels on the host, and end with the states there.
"""

import argparse
import json
import sys
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from embeddings import seconds_of
from tensor_ops import PEER, Row, timed_row

import cera_wgpu as cw
from cera_wgpu.formats.table import F16
from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.checkpoint.weights import Residence, Weights
from cera_wgpu.llm.generation.stage import outputs
from cera_wgpu.llm.vision import built_tower, tower_tensors
from cera_wgpu.llm.vision.conversion import mmproj
from cera_wgpu.model_ops.images import Tile
from cera_wgpu.runtime.steps import Steps

WIDTH, HIDDEN, HEADS, PATCH, POOL, TEXT_WIDTH, EPS = 1152, 4304, 16, 14, 4, 2560, 1e-6
BOUND = 2e-2  # of the relative error


def random_weights(layers: int, size: int) -> dict[str, torch.Tensor]:
    layer = {f"attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
    layer |= {"ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN), "ln1": (WIDTH,), "ln2": (WIDTH,)}
    biased = {f"v.blk.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    biased |= {"v.patch_embd": (WIDTH, 3, PATCH, PATCH), "v.post_ln": (WIDTH,)}
    shapes = {"v.position_embd": ((size // PATCH) ** 2, WIDTH), "mm.soft_emb_norm": (WIDTH,)}
    shapes |= {"mm.input_projection": (WIDTH, TEXT_WIDTH)}
    torch.manual_seed(0)
    weights = {
        f"{k}.weight": torch.randn(v, device=PEER) / 50 + (len(v) == 1) for k, v in (shapes | biased).items()
    }
    weights |= {f"{k}.bias": torch.randn(v[0], device=PEER) / 50 for k, v in biased.items()}
    return {name: values.half() for name, values in weights.items()}


def our_encoder(weights: dict[str, torch.Tensor], layers: int):
    def entry(tensor: torch.Tensor) -> Entry:
        data = tensor.cpu().numpy().reshape(-1).view(np.uint8)
        return Entry(F16, tuple(tensor.shape), lambda start, stop: data[start:stop])

    settings = {"embedding_length": WIDTH, "block_count": layers, "patch_size": PATCH}
    settings |= {"attention.head_count": HEADS, "attention.layer_norm_epsilon": EPS}
    settings |= dict.fromkeys(("image_mean", "image_std"), [0.5] * 3)
    projector = mmproj("gemma3", settings, {name: entry(w) for name, w in weights.items()}, "the benchmark")
    tower = built_tower(
        projector, Weights(tower_tensors(projector), cw.default_device(), "fast", Residence()), TEXT_WIDTH
    )

    steps = Steps(device := cw.default_device())  # which keeps its scratch, as a model's does

    def encode(pixels: np.ndarray) -> np.ndarray:
        tile = Tile(pixels, *(side // tower.step for side in pixels.shape[:2]))
        inputs = [cw.array(values) for values in tower.inputs(tile)]
        (output,) = steps.run(lambda: outputs(tower.encode(tile, *inputs)))
        states = np.empty(output.shape, np.float32)
        device.stream.read(output.buffer, states.data.cast("B"))
        return states

    return encode


@torch.inference_mode()
def torch_encode(w: dict[str, torch.Tensor], layers: int, pixels: np.ndarray) -> np.ndarray:
    def dense(x: torch.Tensor, name: str) -> torch.Tensor:
        return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        return F.layer_norm(x, (WIDTH,), w[f"{name}.weight"], w[f"{name}.bias"], EPS)

    x = torch.from_numpy(pixels).to(PEER).permute(2, 0, 1)[None].half() / 127.5 - 1
    x = F.conv2d(x, w["v.patch_embd.weight"], w["v.patch_embd.bias"], PATCH)
    grid, x = x.shape[2:], x.flatten(2).mT.contiguous() + w["v.position_embd.weight"]
    for block in (f"v.blk.{i}" for i in range(layers)):
        y = norm(x, f"{block}.ln1")
        q, k, v = (dense(y, f"{block}.attn_{n}").unflatten(-1, (HEADS, -1)).transpose(1, 2) for n in "qkv")
        x = x + dense(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2), f"{block}.attn_out")
        y = F.gelu(dense(norm(x, f"{block}.ln2"), f"{block}.ffn_up"), approximate="tanh")
        x = x + dense(y, f"{block}.ffn_down")
    x = F.avg_pool2d(norm(x, "v.post_ln").mT.unflatten(2, grid), POOL).flatten(2).mT
    x = F.rms_norm(x, (WIDTH,), w["mm.soft_emb_norm.weight"], EPS) @ w["mm.input_projection.weight"]
    return x[0].float().cpu().numpy()


def row(layers: int = 27, size: int = 896, profile: bool = False, tune: float = 0) -> Row:
    weights, pixels = (
        random_weights(layers, size),
        np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8),
    )
    encode = our_encoder(weights, layers)
    calls = (lambda: encode(pixels)), (lambda: torch_encode(weights, layers, pixels))
    ours, theirs = (call() for call in calls)
    if tune:
        print(cw.tune(lambda: encode(pixels), seconds=tune, progress=False), file=sys.stderr)
    turns = [tuple(map(seconds_of, calls)) for _ in range(30 if PEER == "cuda" else 1)]
    first, second = zip(*turns[-15:])  # the rest brings the GPU up to its clock
    if profile:
        with cw.profile() as times:
            encode(pixels)
        print(times, file=sys.stderr)
    error = float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
    timed = timed_row("Gemma 3's tower", (size, size), (median(first), median(second)), error)
    return timed | {"correct": error <= BOUND}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=27)
    parser.add_argument("--size", type=int, default=896, help="a multiple of 56")
    parser.add_argument("--profile", action="store_true", help="also print the time of each of our kernels")
    parser.add_argument("--tune", type=float, default=0, help="first search for faster kernels for so long")
    print(json.dumps(result := row(**vars(parser.parse_args()))))
    raise SystemExit(0 if result["correct"] else "wrong result")
