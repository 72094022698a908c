"""Qwen3, dense or with experts: Llama with an RMS norm of each head of Q and of K. Qwen3-VL adds M-RoPE."""

from functools import partial

from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.blocks import (
    Attention,
    Cache,
    Embedding,
    Head,
    Network,
    PreNormLayer,
    feed_forward,
    rope_of,
)
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.config import Config
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights


def network(config: Config, weights: Weights, cache: Cache) -> Network:
    rope, bias = rope_of(config, weights), "blk.0.attn_q.bias" in weights
    embedding = Embedding(config, weights)
    layers = [
        PreNormLayer(
            Attention(config, weights, i, cache, rope, bias=bias, qk_norm=True),
            feed_forward(config, weights, i),
        )
        for i in range(config.layers)
    ]
    return Network(embedding, layers, Head(config, weights, embedding))


def from_transformers(config: Settings, architecture: str = "qwen3", **defaults: object) -> Conversion:
    conversion = Conversion(config, architecture, head_dim=128, use_sliding_window=False, **defaults)
    conversion.add_rope()
    return conversion


def from_moe(config: Settings, architecture: str = "qwen3moe", **defaults: object) -> Conversion:
    conversion = Conversion(config, architecture, num_key_value_heads=4, use_sliding_window=False, **defaults)
    conversion.config.expect("use_sliding_window", False, "a sliding window")
    conversion.add_rope()
    conversion.add_experts(conversion.expert_count())
    conversion.settings["expert_weights_norm"] = conversion.config.flag("norm_topk_prob", False)
    return conversion


def from_vl(config: Settings) -> Conversion:
    conversion = from_transformers(config, "qwen3vl", rope_theta=5e5)
    conversion.add_sections(24, 20, 20)
    return conversion


def from_vl_moe(config: Settings) -> Conversion:
    """Its own files have each expert's matrices transposed, and it always normalizes their weights."""

    def upright(axis: int, entry: Entry) -> Entry:
        is_turned = len(entry.shape) == 3 and entry.shape[axis] != conversion.width
        return entries.transposed(entry) if is_turned else entry

    conversion = from_moe(config, "qwen3vlmoe", rope_theta=5e5)
    conversion.add_sections(24, 20, 20)
    conversion.settings["expert_weights_norm"] = True
    conversion.edit("gate_up_exps.weight", to=partial(upright, 2))
    conversion.edit("down_exps.weight", to=partial(upright, 1))
    return conversion
