"""Llama, and the models that share its shape: SmolLM2, Mistral with a window, and Mixtral with experts."""

from functools import partial

import numpy as np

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
    rope, window = rope_of(config, weights, "adjacent"), config.window()
    bias = "blk.0.attn_q.bias" in weights
    embedding = Embedding(config, weights)
    layers = [
        PreNormLayer(
            Attention(config, weights, i, cache, rope, bias=bias, window=window),
            feed_forward(config, weights, i),
        )
        for i in range(config.layers)
    ]
    return Network(embedding, layers, Head(config, weights, embedding))


def from_transformers(config: Settings, architecture: str = "llama", **defaults: object) -> Conversion:
    conversion = Conversion(config, architecture, **defaults)
    conversion.add_rope()
    pair_rows(conversion)
    return conversion


def pair_rows(conversion: Conversion) -> None:
    """GGUF puts the two elements of each of RoPE's pairs side by side, in the rows of Q and K."""

    def paired(count: int) -> entries.Indices:
        return np.arange(count).reshape(-1, 2, conversion.head_size // 2).swapaxes(1, 2).ravel()

    for name, key in ("q", "attention.head_count"), ("k", "attention.head_count_kv"):
        if conversion.head_size and conversion.head_size % 2 == 0:
            count, endings = (
                conversion.settings[key] * conversion.head_size,
                (f"_{name}.weight", f"_{name}.bias"),
            )
            conversion.reorder_rows(*endings, count=count, order=partial(paired, count))


def from_mistral(config: Settings) -> Conversion:
    conversion = from_transformers(config, num_key_value_heads=8, sliding_window=4096)
    conversion.add_window()
    return conversion


def from_mixtral(config: Settings) -> Conversion:
    conversion = from_transformers(config, num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6)
    conversion.add_window()
    conversion.add_experts(conversion.expert_count())
    return conversion
