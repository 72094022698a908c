"""GLM-4.5 to 4.7: ordinary attention with partial RoPE, and DeepSeek-V3's experts."""

from cera_wgpu.llm.architectures import deepseek3
from cera_wgpu.llm.blocks import (
    Attention,
    Cache,
    Embedding,
    Head,
    Network,
    PreNormLayer,
    generating_layers,
    rope_of,
    with_guesser,
)
from cera_wgpu.llm.checkpoint.config import Config, optional_size
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights

DEFAULTS = {
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
}


def network(config: Config, weights: Weights, cache: Cache) -> Network:
    rope = rope_of(config, weights, partial=True)
    bias, qk_norm = "blk.0.attn_q.bias" in weights, "blk.0.attn_q_norm.weight" in weights
    embedding = Embedding(config, weights)

    def layer(i: int) -> PreNormLayer:
        return PreNormLayer(
            Attention(config, weights, i, cache, rope, bias=bias, qk_norm=qk_norm),
            deepseek3.mlp(config, weights, i, norm="post_attention_norm"),
        )

    layers = list(map(layer, generating_layers(config, weights)))
    return with_guesser(
        Network(embedding, layers, Head(config, weights, embedding)), config, weights, cache, layer
    )


def from_transformers(config: Settings) -> Conversion:
    conversion = Conversion(config, "glm4moe", **DEFAULTS)
    conversion.add_rope(partial=True)
    deepseek3.add_experts(conversion)
    conversion.settings["leading_dense_block_count"] = optional_size(
        conversion.config, "first_k_dense_replace"
    )
    return conversion
