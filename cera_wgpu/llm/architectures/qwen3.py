"""Qwen3, dense or with experts: Llama with an RMS norm of each head of Q and of K."""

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


def from_transformers(config: Settings) -> Conversion:
    conversion = Conversion(config, "qwen3", head_dim=128, use_sliding_window=False)
    conversion.add_rope()
    return conversion


def from_moe(config: Settings) -> Conversion:
    conversion = Conversion(config, "qwen3moe", num_key_value_heads=4, use_sliding_window=False)
    conversion.config.expect("use_sliding_window", False, "a sliding window")
    conversion.add_rope()
    conversion.add_experts(conversion.expert_count())
    conversion.settings["expert_weights_norm"] = conversion.config.flag("norm_topk_prob", False)
    return conversion
