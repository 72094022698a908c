"""Causal self-attention."""

from cera_wgpu.llm.blocks.cache import Cache
from cera_wgpu.llm.loading.checkpoint import Config
from cera_wgpu.llm.loading.weights import Weights
from cera_wgpu.nn.batch import Batch
from cera_wgpu.nn.fused import normed_projections
from cera_wgpu.nn.paged import paged_attention
from cera_wgpu.nn.rope import Rope
from cera_wgpu.ops.linear import linear
from cera_wgpu.planning.attention import AttentionLayer
from cera_wgpu.tensor import Tensor


def rope_of(config: Config, weights: Weights) -> Rope:
    pairing, scaling = config.rope_pairing, config.rope_scaling
    return Rope(config.head_size, config.rope_base, pairing=pairing, scaling=scaling, device=weights.device)


class Attention:
    """Returns x + attention(rms_norm(x)), with grouped heads.

    `bias` adds one to Q, K and V, and `qk_norm` normalizes each head of Q and of K before RoPE.
    """

    def __init__(
        self,
        config: Config,
        weights: Weights,
        block: str,
        cache: Cache,
        rope: Rope,
        *,
        bias: bool = False,
        qk_norm: bool = False,
    ) -> None:
        width, size = config.width, config.head_size
        queries, keys = config.heads * size, config.kv_heads * size
        rows = {f"{block}.attn_q": queries, f"{block}.attn_k": keys, f"{block}.attn_v": keys}
        self.rope, self.precision = rope, weights.precision
        self.norm = weights.vector(f"{block}.attn_norm.weight", width)
        self.qkv = weights.stacked({f"{name}.weight": count for name, count in rows.items()}, width)
        self.bias = weights.joined({f"{name}.bias": count for name, count in rows.items()}) if bias else None
        norms = {f"{block}.attn_{name}_norm.weight": size for name in "qk"}
        self.qk_norm = weights.joined(norms).reshape(2, size) if qk_norm else None
        self.output = weights.matrix(f"{block}.attn_output.weight", width, queries)
        self.output_bias = weights.optional(f"{block}.attn_output.bias", width)
        self.pages, heads = cache.paged(size, config.kv_heads)
        self.layer = AttentionLayer(
            heads, config.kv_heads, size**-0.5, config.eps, fast=self.precision == "fast"
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        qkv = normed_projections(
            x, self.norm, self.qkv, self.bias, eps=self.layer.eps, precision=self.precision
        )
        mixed = paged_attention(qkv, self.pages, batch, self.layer, rope=self.rope, norm=self.qk_norm)
        return linear(mixed, self.output, self.output_bias, residual=x, precision=self.precision)
