"""Ministral 3 and Devstral 2: Llama with YaRN, and with queries that grow past the original context."""

from cera_wgpu.llm.architectures import llama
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
from cera_wgpu.llm.checkpoint import yarn
from cera_wgpu.llm.checkpoint.config import Config, optional_number
from cera_wgpu.llm.checkpoint.conversion import MSCALES, ORIGINAL, Conversion
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights

BETA = "llama_4_scaling_beta"
ROPE = {"type": "yarn", "rope_theta": 1e6, "factor": 16.0, ORIGINAL: 16384, BETA: 0.1} | dict.fromkeys(
    MSCALES, 1.0
)


def network(config: Config, weights: Weights, cache: Cache) -> Network:
    """A query is multiplied by 1 + beta * ln(1 + position // original context)."""
    settings, window = config.settings, config.window()
    factor, mscale = yarn.stretch(settings), optional_number(settings, yarn.LOG_MULTIPLIER)
    magnitude = mscale and yarn.usual_magnitude(factor) / yarn.usual_magnitude(factor, mscale)
    rope = rope_of(config, weights, "adjacent", yarn_magnitude=magnitude)
    beta = optional_number(settings, "attention.temperature_scale")
    growth = (beta, settings.size("rope.scaling.original_context_length", config.context)) if beta else None
    embedding = Embedding(config, weights)
    layers = [
        PreNormLayer(
            Attention(config, weights, i, cache, rope, window=window, growth=growth),
            feed_forward(config, weights, i),
        )
        for i in range(config.layers)
    ]
    return Network(embedding, layers, Head(config, weights, embedding))


def from_transformers(config: Settings) -> Conversion:
    defaults = {"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_parameters": ROPE}
    conversion = Conversion(config, "mistral3", **defaults)
    rope = conversion.rope_parameters()
    conversion.add_rope(own=(*MSCALES, BETA, "max_position_embeddings"))
    conversion.add_window()
    llama.pair_rows(conversion)
    if beta := optional_number(rope, BETA):
        conversion.settings["attention.temperature_scale"] = beta
        conversion.settings["rope.scaling.original_context_length"] = rope.size(ORIGINAL)
    return conversion
