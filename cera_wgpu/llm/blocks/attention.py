"""Causal self-attention."""

from typing import Literal

from cera_wgpu.kernels.cache import Heads
from cera_wgpu.llm.blocks.cache import Cache
from cera_wgpu.llm.blocks.linear import Linear
from cera_wgpu.llm.blocks.norms import RMSNorm
from cera_wgpu.llm.blocks.rope import LongRope
from cera_wgpu.llm.checkpoint.config import Config
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.batch import Batch
from cera_wgpu.model_ops.joins import gated
from cera_wgpu.model_ops.paged import paged_attention
from cera_wgpu.model_ops.rope import Rotation
from cera_wgpu.planning.attention import AttentionLayer
from cera_wgpu.tensor import Tensor


class Attention:
    """Returns attention(rms_norm(x)) + residual, with grouped heads.

    `bias` adds one to Q, K and V. `qk_norm` normalizes each head of Q and of K before RoPE, and `value_norm`
    each head of V. `scale` replaces 1 / sqrt(head size). `sinks` are scores that compete with the keys, and
    `gate` multiplies the heads' results by the sigmoid of a fourth projection, which with `head_gate` has one
    value a head.

    With `raw_keys`, K before its norm serves as V. A layer that `shares` another's cache has only Q. With
    `ahead`, an image's tokens all see each other, if the model's tower asks for that.
    """

    def __init__(
        self,
        config: Config,
        weights: Weights,
        layer: int,
        cache: Cache,
        rope: Rotation | None,
        *,
        bias: bool = False,
        qk_norm: bool = False,
        value_norm: bool = False,
        scale: float | None = None,
        window: int | None = None,
        growth: tuple[float, int] | None = None,
        sinks: bool = False,
        gate: bool = False,
        head_gate: bool = False,
        raw_keys: bool = False,
        ahead: bool = False,
        shares: "Attention | None" = None,
    ) -> None:
        block, width, size = f"blk.{layer}.attn", config.width, config.head_size
        kv_heads = shares.layer.kv_heads if shares else config.kv_heads(layer)
        self.given: Literal["qkv", "qk", "q"] = "q" if shares else "qk" if raw_keys else "qkv"
        self.rope, self.value_norm = rope, value_norm
        self.norm = RMSNorm(config, weights, f"{block}_norm.weight")

        queries = config.heads * size
        rows = {f"{block}_{name}": queries if name == "q" else kv_heads * size for name in self.given}
        if f"{block}_qkv.weight" in weights:
            rows = {f"{block}_qkv": sum(rows.values())}
        self.gate_column, self.head_gate = sum(rows.values()) if gate or head_gate else 0, head_gate
        rows |= {f"{block}_gate": config.heads if head_gate else queries} if self.gate_column else {}
        self.qkv = Linear.joined(weights, rows, width, bias)
        norms = {f"{block}_{name}_norm.weight": size for name in self.given[:2]}
        self.qk_norm = weights.joined(norms).reshape(-1, size) if qk_norm else None
        self.sinks = weights.floats(f"{block}_sinks.weight", config.heads) if sinks else None
        self.output = Linear.load(weights, f"{block}_output", width, queries, bias=None)

        heads, fast = Heads(size, cache.dtype), weights.precision == "fast"
        self.pages: Tensor = (
            cache.share(layer, shares.pages) if shares else cache.paged(layer, heads, kv_heads, window)
        )
        self.layer: AttentionLayer = AttentionLayer(
            heads,
            kv_heads,
            scale or size**-0.5,
            config.eps,
            window=window,
            fast=fast,
            growth=growth,
            ahead=ahead and cache.whole_images,
        )
        if isinstance(rope, LongRope):
            cache.short_context = rope.short_context

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        qkv = self.qkv.after(self.norm, x)
        mixed = paged_attention(
            qkv[:, : self.gate_column] if self.gate_column else qkv,
            self.pages,
            batch,
            self.layer,
            rope=self.rope,
            norm=self.qk_norm,
            sinks=self.sinks,
            value_norm=self.value_norm,
            given=self.given,
        )
        if self.head_gate:
            heads = mixed.reshape(len(mixed), -1, self.layer.heads.size)
            mixed = gated(heads, qkv[:, self.gate_column :, None], "sigmoid").reshape(*mixed.shape)
        elif self.gate_column:
            mixed = gated(mixed, qkv[:, self.gate_column :], "sigmoid")
        return self.output(mixed, residual=residual)
