"""Gemma 4: the image scaled to a budget of tokens, each of 3 by 3 patches.

The tower's layers are like the language model's, with RoPE by column and by row. The 12B ("unified") has no
layers, and projects each token's pixels directly.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import floor, inf, prod, sqrt
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.blocks import Linear
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.llm.vision import blocks
from cera_wgpu.llm.vision.conversion import TowerConversion
from cera_wgpu.llm.vision.tower import PATCHES, Layout, Tower
from cera_wgpu.model_ops.joins import add_normed, gated
from cera_wgpu.model_ops.rope import base_frequencies
from cera_wgpu.nn.norm import rms_norm
from cera_wgpu.ops import fusion
from cera_wgpu.ops.elementwise import maximum, minimum
from cera_wgpu.tensor import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

FEWEST_TOKENS, USUAL_TOKENS = 70, 280  # of the budgets that the models were trained with
CAUSAL_WIDTHS = 1536, 2560  # E2B and E4B read an image's tokens in order. llama.cpp's files do not say so.
POSITIONS = "v.position_embd.weight"
PROJECTION = {r"embed_vision\.(multimodal_embedder\.)?embedding_projection": "mm.input_projection"}
NAMES = {
    r"vision_tower\.": "v.",
    r"encoder\.layers": "blk",
    r"patch_embedder\.input_proj": "patch_embd",
    r"patch_embedder\.position_embedding_table": "position_embd.weight",
    r"\.linear\.": ".",
    r"self_attn\.o_proj": "attn_out",
    r"self_attn\.([qkv])_proj": r"attn_\1",
    r"self_attn\.": "attn_",
    r"mlp\.(gate|up|down)_proj": r"ffn_\1",
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
}
UNIFIED_NAMES = {
    r"(vision_embedder|embed_vision)\.": "v.",
    "patch_dense": "patch_embd",
    "pos_embedding": "position_embd.weight",
    "pos_norm": "patch_ln3",
    r"patch_ln(\d)": r"patch_norm.\1",
}


class Budgeted(Tower):
    """What both kinds have in common: the layout, a table of positions for each axis, and the projection."""

    architectures = ("gemma4",)
    mark = token = "<|image|>"
    resampling = "bicubic"

    def __init__(self, settings: Settings, weights: Weights, width: int) -> None:
        super().__init__(settings, weights, width, settings.size("projector.scale_factor", 3))
        self.most_tokens, self.eps = _budget(settings), settings.number(blocks.EPS)
        self.whole = settings.flag("bidirectional", width not in CAUSAL_WIDTHS)
        self.positions = weights.floats(POSITIONS, 2, weights.rows(POSITIONS), self.width)
        self.ones = weights.constant("v.ones", np.ones(self.width))
        self.projection = Linear.load(weights, "mm.input_projection", width, self.width)
        self.longest = self.most_tokens  # of a side

    @classmethod
    def prepared(cls, settings: Settings, tensors: Mapping[str, Entry]) -> dict[str, Entry]:
        """Leaves out the positions that no image within the budget reaches, which are most."""
        kept = super().prepared(settings, tensors)
        if (table := kept.get(POSITIONS)) and len(table.shape) == 3:
            reached = min(table.shape[1], _budget(settings) * settings.size("projector.scale_factor", 3))
            kept[POSITIONS] = entries.rows(table, np.arange(reached))
        return kept

    def layout(self, image: "Picture", low: bool) -> Layout:
        tokens = min(FEWEST_TOKENS, self.most_tokens) if low else self.most_tokens
        factor = sqrt(tokens * self.step**2 / prod(image.size))
        counts = [floor(factor * side / self.step) for side in image.size]
        if not min(counts):  # a thin strip
            counts = [min(side // min(image.size), tokens) for side in image.size]
        width, height = (min(count, self.longest) * self.step for count in counts)
        return ["<|image>", self.tile(self.resized(image, width, height)), "<image|>"]

    def placed(self, rows: int, columns: int) -> Tensor:
        return (self.positions[0, :columns] + self.positions[1, :rows, None]).reshape(-1, self.width)

    def projected(self, x: Tensor) -> Tensor:
        return self.projection(rms_norm(x, self.ones, eps=self.eps))


def _budget(settings: Settings) -> int:
    area = (settings.size("patch_size") * settings.size("projector.scale_factor", 3)) ** 2
    return settings.size("image_max_pixels", USUAL_TOKENS * area) // area


class Clipped:
    """A projection that keeps its input and its output within the ranges that it was trained with."""

    def __init__(self, weights: Weights, name: str, rows: int, columns: int) -> None:
        def limit(end: str, default: float) -> float:
            return float(weights.values(f"{name}.{end}", 1)[0]) if f"{name}.{end}" in weights else default

        self.linear = Linear.load(weights, name, rows, columns)
        self.before = limit("input_min", -inf), limit("input_max", inf)
        self.after = limit("output_min", -inf), limit("output_max", inf)

    def __call__(self, x: Tensor) -> Tensor:
        return _clipped(self.linear(_clipped(x, *self.before)), *self.after)


def _clipped(x: Tensor, low: float, high: float) -> Tensor:
    if (low, high) == (-inf, inf):
        return x
    with fusion.fusing():
        return fusion.computed(minimum(maximum(x, low), high))


class Layer:
    def __init__(self, settings: Settings, weights: Weights, block: str, ones: Tensor) -> None:
        width, hidden = settings.size("embedding_length"), weights.rows(f"{block}.ffn_up.weight")
        self.eps, self.size, self.precision = settings.number(blocks.EPS), len(ones), weights.precision
        self.qkv = [Clipped(weights, f"{block}.attn_{name}", width, width) for name in "qkv"]
        self.head_norms = [*(weights.floats(f"{block}.attn_{n}_norm.weight", self.size) for n in "qk"), ones]
        self.output = Clipped(weights, f"{block}.attn_out", width, width)
        self.gate, self.up = (
            Clipped(weights, f"{block}.ffn_{name}", hidden, width) for name in ("gate", "up")
        )
        self.down = Clipped(weights, f"{block}.ffn_down", width, hidden)
        names = "ln1", "attn_post_norm", "ln2", "ffn_post_norm"
        self.norms = [weights.floats(f"{block}.{name}.weight", width) for name in names]

    def __call__(self, x: Tensor, *turns: Tensor) -> Tensor:
        norm = partial(rms_norm, eps=self.eps)
        y = norm(x, self.norms[0])
        q, k, v = (norm(f(y).reshape(len(x), -1, self.size), w) for f, w in zip(self.qkv, self.head_norms))
        y = blocks.attended(
            blocks.rotated(q, *turns), blocks.rotated(k, *turns), v, self.precision, scale=1.0
        )
        x = add_normed(self.output(y), self.norms[1], x, eps=self.eps)
        y = norm(x, self.norms[2])
        y = self.down(gated(self.up(y), self.gate(y), "gelu_tanh"))
        return add_normed(y, self.norms[3], x, eps=self.eps)


class Gemma4(Budgeted):
    def __init__(self, settings: Settings, weights: Weights, width: int) -> None:
        super().__init__(settings, weights, width)
        size, count = self.width // blocks.head_count(settings, 4), settings.size("block_count")
        self.longest, self.frequencies = (
            self.positions.shape[1] // self.merge,
            base_frequencies(size // 2, 100),
        )
        self.patches = blocks.patch_embedding(weights, self.width, self.patch)
        self.layers = [Layer(settings, weights, f"v.blk.{i}", self.ones[:size]) for i in range(count)]
        self.bias = weights.optional("v.std_bias", self.width)
        self.scale = None if self.bias is None else weights.floats("v.std_scale", self.width)

    def tables(self, rows: int, columns: int) -> list[NDArray[Any]]:
        return blocks.turns(np.indices((rows, columns))[::-1].reshape(2, -1).T[..., None] * self.frequencies)

    def __call__(self, patches: Tensor, *others: Tensor) -> Tensor:
        rows, columns, size = patches.shape
        x = self.patches(patches.reshape(-1, size) * 2 - 1, residual=self.placed(rows, columns))
        for layer in self.layers:
            x = layer(x, *others)
        x = blocks.pooled(x, columns, self.merge) * sqrt(self.width)
        return self.projected(x if self.bias is None or self.scale is None else (x - self.bias) * self.scale)


class Unified(Budgeted):
    def __init__(self, settings: Settings, weights: Weights, width: int) -> None:
        super().__init__(settings, weights, width)
        self.patch, self.merge, self.longest = self.step, 1, self.positions.shape[1]
        self.patches = blocks.patch_embedding(weights, self.width, self.patch)
        sizes = 3 * self.patch**2, self.width, self.width
        self.norms = [
            blocks.layer_norm(weights, f"v.patch_norm.{i}", n, 1e-5) for i, n in enumerate(sizes, 1)
        ]

    def __call__(self, patches: Tensor, *others: Tensor) -> Tensor:
        rows, columns, size = patches.shape
        x = self.norms[1](self.patches(self.norms[0](patches.reshape(-1, size))))
        return self.projected(self.norms[2](x + self.placed(rows, columns)))


def _add_common(conversion: TowerConversion, kind: str, names: Mapping[str, str]) -> int:
    """Returns the pixels along a token's side."""
    conversion.start(kind, {**PROJECTION, **names}, normalizes=False)
    conversion.add_sizes(width=768, hidden=3072, layers=16, heads=12, patch=16, image=224)
    text, merge = conversion.config.section("text_config"), conversion.vision.size("pooling_kernel_size", 3)
    text.expect("pad_token_id", 0, "this padding token in a model with images")
    step: int = conversion.settings["patch_size"] * merge
    usual = (
        "vision"
        if kind == "gemma4uv" and text.prefix + "use_bidirectional_attention" not in text.values
        else None
    )
    conversion.settings |= {
        "projector.scale_factor": merge,
        "image_max_pixels": conversion.processor.size("max_soft_tokens", USUAL_TOKENS) * step**2,
        "bidirectional": (text.get("use_bidirectional_attention") or usual) == "vision",
    }
    return step


def from_transformers(conversion: TowerConversion) -> None:
    _add_common(conversion, "gemma4v", NAMES)
    conversion.as_convolution()
    conversion.vision.section("rope_parameters").expect("rope_theta", 100, "this RoPE in a vision tower")
    conversion.tensors = {n: e if e.shape else replace(e, shape=(1,)) for n, e in conversion.tensors.items()}


def from_unified(conversion: TowerConversion) -> None:
    step, width = (
        _add_common(conversion, "gemma4uv", UNIFIED_NAMES),
        conversion.vision.size("mm_embed_dim", 3840),
    )
    conversion.settings |= dict.fromkeys(("feed_forward_length", "block_count", "attention.head_count"), 0)
    conversion.settings["embedding_length"] = width
    for name in PATCHES, "v.patch_norm.1.weight", "v.patch_norm.1.bias":
        conversion.put_channels_first(name, step)
    if (table := conversion.tensors.get(POSITIONS)) and table.shape[1:] == (2, width):
        count = table.shape[0]
        by_axis = entries.rows(
            replace(table, shape=(2 * count, width)), np.arange(2 * count).reshape(-1, 2).T.ravel()
        )
        conversion.tensors[POSITIONS] = replace(by_axis, shape=(2, count, width))
