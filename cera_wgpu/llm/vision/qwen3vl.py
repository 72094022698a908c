"""Qwen3-VL and Qwen3.5: the image at about its own size, with RoPE by row and by column.

In Qwen3-VL, some of the tower's layers also feed the language model's first layers ("deepstack").
"""

from collections.abc import Mapping
from dataclasses import replace
from math import isqrt, prod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.llm.vision import blocks
from cera_wgpu.llm.vision.conversion import TowerConversion
from cera_wgpu.llm.vision.tower import PATCHES, Layout, Tower
from cera_wgpu.model_ops.rope import base_frequencies
from cera_wgpu.ops.copies import concat
from cera_wgpu.tensor import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

EPS = 1e-6
MOST_TOKENS = (
    2048  # which hold a screen of 1920 by 1080. The files allow 16384, whose scratch takes gigabytes.
)
NAMES = {
    r"visual\.blocks": "v.blk",
    r"visual\.patch_embed\.proj": "v.patch_embd",
    r"visual\.pos_embed": "v.position_embd",
    r"visual\.merger\.norm": "v.post_ln",
    r"visual\.merger\.linear_fc1": "mm.0",
    r"visual\.merger\.linear_fc2": "mm.2",
    r"\.norm(\d)": r".ln\1",
    r"attn\.qkv": "attn_qkv",
    r"attn\.proj": "attn_out",
    r"mlp\.linear_fc1": "ffn_up",
    r"mlp\.linear_fc2": "ffn_down",
    "linear_fc": "fc",
}


class Qwen3VL(Tower):
    architectures = ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")
    mark = token = "<|image_pad|>"
    around = "<|vision_start|>", "<|vision_end|>"
    resampling = "bicubic"
    spatial = True

    def __init__(self, settings: Settings, weights: Weights, width: int) -> None:
        super().__init__(settings, weights, width, settings.size("spatial_merge_size", 2))
        area, size, count = self.step**2, self.width * self.merge**2, settings.size("block_count")
        self.most = max(min(settings.size("image_max_pixels", 1 << 24) // area, MOST_TOKENS), 1)
        self.fewest = max(min(settings.size("image_min_pixels", 1 << 16) // area, self.most), 1)
        self.most_tokens = max(self.most, min(2 * self.fewest, MOST_TOKENS))
        self.frequencies = base_frequencies(self.width // blocks.head_count(settings, 4) // 2, 1e4)

        self.side = isqrt(weights.rows("v.position_embd.weight"))
        self.patches = blocks.patch_embedding(weights, self.width, self.patch)
        self.positions = weights.floats("v.position_embd.weight", self.side**2, self.width)
        self.layers = [blocks.Layer(settings, weights, f"v.blk.{i}", EPS) for i in range(count)]
        self.norm = blocks.layer_norm(weights, "v.post_ln", self.width, EPS)
        self.projection = blocks.MLP(weights, "mm.0", "mm.2", size, width)
        self.taps = {
            i: (
                blocks.layer_norm(weights, f"v.deepstack.{i}.norm", size, EPS),
                blocks.MLP(weights, f"v.deepstack.{i}.fc1", f"v.deepstack.{i}.fc2", size, width),
            )
            for i, tapped in enumerate(settings.list_of("is_deepstack_layers", bool, default=[])[:count])
            if tapped
        }
        self.depth = len(self.taps)

    @classmethod
    def prepared(cls, settings: Settings, tensors: Mapping[str, Entry]) -> dict[str, Entry]:
        """An image is a video of two equal frames, so their two matrices act as their sum."""
        kept = super().prepared(settings, tensors)
        a, b = kept.get(PATCHES), kept.pop(f"{PATCHES}.1", None)
        if not (a and b and a.shape and a.shape == b.shape and {a.format, b.format} <= {*entries.FLOATS}):
            raise settings.error(f"{PATCHES} and {PATCHES}.1 must be floats of one shape")

        def summed(first: int, last: int) -> NDArray[Any]:
            ends = first * a.shape[1], last * a.shape[1]
            return entries.floats(a, *ends) + entries.floats(b, *ends)

        return kept | {PATCHES: entries.from_rows(a.shape, summed)}

    def layout(self, image: "Picture", low: bool) -> Layout:
        return [self.fitted(image, self.fewest, self.fewest if low else self.most)]

    def tables(self, rows: int, columns: int) -> list[NDArray[Any]]:
        """The weights of a bilinear resize from corner to corner, for each axis, and then RoPE's turns."""
        side = self.side
        distances = [np.linspace(0, side - 1, count)[:, None] - np.arange(side) for count in (rows, columns)]
        angles = np.indices((rows, columns)).reshape(2, -1).T[..., None] * self.frequencies
        weights = [np.maximum(1 - abs(distance), 0).astype(np.float32) for distance in distances]
        return [*weights, *blocks.turns(angles.reshape(rows * columns, 1, -1))]

    def __call__(self, patches: Tensor, *others: Tensor) -> Tensor:
        (down, across, *turns), columns, deep = others, patches.shape[1], []
        rows = patches.reshape(-1, patches.shape[2])
        x = self.patches(rows, residual=blocks.resampled(self.positions, down, across))
        for i, layer in enumerate(self.layers):
            x = layer(x, *turns)
            if i in self.taps:
                norm, projection = self.taps[i]
                deep.append(projection(norm(blocks.merged(x, columns, self.merge))))
        states = self.projection(blocks.merged(self.norm(x), columns, self.merge))
        return concat([states, *deep], -1) if deep else states


def from_transformers(conversion: TowerConversion) -> None:
    vision, processor, settings = conversion.vision, conversion.processor, conversion.settings
    usual = [8, 16, 24] if conversion.config.text("model_type").startswith("qwen3_vl") else []
    tapped = vision.list_of("deepstack_visual_indexes", int, default=usual) if usual else []
    taps = {
        rf"visual\.deepstack_merger_list\.{i}\.": f"v.deepstack.{layer}." for i, layer in enumerate(tapped)
    }
    conversion.start("qwen3vl_merger", NAMES | taps)
    side = isqrt(vision.size("num_position_embeddings", 2304)) * vision.size("patch_size", 16)
    conversion.add_sizes(width=1152, hidden=4304, layers=27, heads=16, patch=16, image=side)
    vision.expect("temporal_patch_size", 2, "this number of frames in a patch")
    vision.section("rope_parameters").expect("rope_theta", 1e4, "this RoPE in a vision tower")
    size = processor.section("size")
    settings |= {
        "spatial_merge_size": vision.size("spatial_merge_size", 2),
        "is_deepstack_layers": [layer in tapped for layer in range(min(settings["block_count"], 1024))],
        "image_min_pixels": processor.size("min_pixels", size.size("shortest_edge", 1 << 16)),
        "image_max_pixels": processor.size("max_pixels", size.size("longest_edge", 1 << 24)),
    }
    conversion.tensors = with_frames_apart(conversion.tensors)


def with_frames_apart(tensors: Mapping[str, Entry]) -> dict[str, Entry]:
    """Splits the convolution over two frames into one for each."""
    if not (both := tensors.get(PATCHES)) or both.shape[-3:-2] != (2,) or prod(both.shape[:-3]) % 3:
        return dict(tensors)
    count, patch = prod(both.shape[:-3]), both.shape[-2:]
    frames = [entries.rows(replace(both, shape=(count, 2, prod(patch))), np.array([i])) for i in (0, 1)]
    first, second = (replace(frame, shape=(count // 3, 3, *patch)) for frame in frames)
    return {**tensors, PATCHES: first, f"{PATCHES}.1": second}
