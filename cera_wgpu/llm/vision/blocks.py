"""The parts that towers are written with. States have shape (patches, width), row after row."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu import nn
from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.blocks import Linear
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.ops import fusion
from cera_wgpu.ops.matmul import matmul
from cera_wgpu.ops.reductions import mean
from cera_wgpu.tensor import Tensor

EPS = "attention.layer_norm_epsilon"


def layer_norm(weights: Weights, name: str, width: int, eps: float) -> "partial[Tensor]":
    weight, bias = (weights.floats(f"{name}.{kind}", width) for kind in ("weight", "bias"))
    return partial(nn.layer_norm, weight=weight, bias=bias, eps=eps)


def patch_embedding(weights: Weights, width: int, patch: int) -> Linear:
    return Linear.load(weights, "v.patch_embd", width, 3 * patch**2, bias=None).exact()


def head_count(settings: Settings, multiple: int = 1) -> int:
    heads, width = settings.size("attention.head_count"), settings.size("embedding_length")
    if width % (heads * multiple):
        raise settings.error(f"the vision tower's {heads} heads do not fit its width of {width}")
    return heads


def attended(q: Tensor, k: Tensor, v: Tensor, precision: str, scale: float | None = None) -> Tensor:
    """Every patch attends to all. The operands have shape (patches, heads, head size)."""
    q, k, v = (each.transpose(1, 0, 2) for each in (q, k, v))
    mixed = nn.scaled_dot_product_attention(q, k, v, scale=scale, precision=precision)
    return mixed.transpose(1, 0, 2).reshape(q.shape[1], -1)


def turns(angles: NDArray[Any]) -> list[NDArray[Any]]:
    """Returns the tables of `rotated` for angles of shape (patches, parts of a head, pairs of a part)."""
    cos, sin = np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)
    return [np.stack(pair, axis=2)[:, None] for pair in ((cos, cos), (-sin, sin))]


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies a RoPE that pairs the halves of each part of each head."""
    halves = x.reshape(*x.shape[:2], *cos.shape[2:])
    with fusion.fusing():
        result = fusion.computed(halves * cos + halves[:, :, :, ::-1] * sin)
    return result.reshape(x.shape)


def squares(x: Tensor, columns: int, side: int) -> Tensor:
    """Groups neighbouring patches. The shape is (rows of squares, columns of them, side, side, width)."""
    return x.reshape(-1, side, columns // side, side, x.shape[1]).transpose(0, 2, 1, 3, 4)


def merged(x: Tensor, columns: int, side: int) -> Tensor:
    """Returns a row for each square, with its patches' states side by side."""
    return squares(x, columns, side).reshape(-1, side * side * x.shape[1])


def pooled(x: Tensor, columns: int, side: int) -> Tensor:
    """Returns the mean state of each square."""
    return mean(squares(x, columns, side), (2, 3)).reshape(-1, x.shape[1])


def resampled(table: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Stretches a square table of positions. `down` and `across` weigh its rows and its columns."""
    side, width = down.shape[1], table.shape[1]
    if len(down) <= len(across):  # the shorter axis goes first, which keeps the step between them small
        result = matmul(across, matmul(down, table.reshape(side, -1)).reshape(-1, side, width))
    else:
        result = matmul(down, matmul(across, table.reshape(side, side, width)).reshape(side, -1))
    return result.reshape(-1, width)


class MLP:
    """Returns second(gelu(first(x))), with the exact GELU."""

    def __init__(self, weights: Weights, first: str, second: str, inputs: int, outputs: int) -> None:
        hidden = weights.rows(f"{first}.weight")
        self.first = Linear.load(weights, first, hidden, inputs, bias=None)
        self.second = Linear.load(weights, second, outputs, hidden, bias=None)

    def __call__(self, x: Tensor) -> Tensor:
        return self.second(nn.gelu(self.first(x)))


class Layer:
    """A layer of SigLIP: attention and an MLP, each after a layer norm. With `turns`, it has RoPE."""

    def __init__(self, settings: Settings, weights: Weights, block: str, eps: float) -> None:
        width, self.heads = settings.size("embedding_length"), head_count(settings)
        fused = f"{block}.attn_qkv"
        rows = (
            {fused: 3 * width}
            if f"{fused}.weight" in weights
            else {f"{block}.attn_{n}": width for n in "qkv"}
        )
        self.attention_norm = layer_norm(weights, f"{block}.ln1", width, eps)
        self.qkv = Linear.joined(weights, rows, width, bias=True)
        self.output = Linear.load(weights, f"{block}.attn_out", width, width, bias=True)
        self.mlp_norm = layer_norm(weights, f"{block}.ln2", width, eps)
        hidden = weights.rows(f"{block}.ffn_up.weight")
        self.up = Linear.load(weights, f"{block}.ffn_up", hidden, width, bias=True)
        self.down = Linear.load(weights, f"{block}.ffn_down", width, hidden, bias=True)

    def __call__(self, x: Tensor, *turns: Tensor) -> Tensor:
        x = self.output(self._attended(x, *turns), residual=x)
        return self.down(self.up(self.mlp_norm(x), activation="gelu"), residual=x)

    def _attended(self, x: Tensor, *turns: Tensor) -> Tensor:
        heads = self.heads
        qkv = self.qkv(self.attention_norm(x)).reshape(len(x), 3 * heads, -1)
        qk = rotated(qkv[:, : 2 * heads], *turns) if turns else qkv
        return attended(qk[:, :heads], qk[:, heads : 2 * heads], qkv[:, 2 * heads :], self.qkv.precision)


class SigLIP:
    """The encoder of SmolVLM, Gemma 3 and LFM2-VL, with a learned table of `side` by `side` positions."""

    def __init__(self, settings: Settings, weights: Weights) -> None:
        width, eps, count = (
            settings.size("embedding_length"),
            settings.number(EPS),
            settings.size("block_count"),
        )
        self.side = int(weights.rows("v.position_embd.weight") ** 0.5)
        self.patches = patch_embedding(weights, width, settings.size("patch_size"))
        self.positions = weights.floats("v.position_embd.weight", self.side**2, width)
        self.layers = [Layer(settings, weights, f"v.blk.{i}", eps) for i in range(count)]
        self.norm = layer_norm(weights, "v.post_ln", width, eps)
        weights.discard(f"v.blk.{count}.")  # where the model reads the last layer but one

    def __call__(self, patches: Tensor, positions: Tensor | None = None) -> Tensor:
        rows = patches.reshape(-1, patches.shape[2])
        x = self.patches(rows, residual=self.positions if positions is None else positions)
        for layer in self.layers:
            x = layer(x)
        return self.norm(x)


def with_mlps_in_order(settings: Settings, tensors: Mapping[str, Entry]) -> dict[str, Entry]:
    """Older mmproj files have the names of each MLP's two projections the wrong way round."""
    width, down = settings.size("embedding_length"), tensors.get("v.blk.0.ffn_down.weight")
    if not down or down.shape[:1] == (width,):
        return dict(tensors)
    swaps = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {".".join(swaps.get(word, word) for word in name.split(".")): e for name, e in tensors.items()}
