"""LFM2, dense or with experts: most layers mix tokens by a gated short convolution, and the others attend."""

from gguf import ExpertGatingFuncType

from cera_wgpu.llm.blocks import (
    Attention,
    Cache,
    Embedding,
    Experts,
    GatedMLP,
    Head,
    Network,
    PreNormLayer,
    ShortConv,
    rope_of,
)
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.config import Config, optional_size
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights

KV_HEADS = "attention.head_count_kv"  # 0 for a convolution layer


def network(config: Config, weights: Weights, cache: Cache) -> Network:
    rope, settings = rope_of(config, weights), config.settings
    dense = config.layers
    if optional_size(settings, "expert_count"):
        settings.expect("expert_gating_func", ExpertGatingFuncType.SIGMOID, "this scoring of experts")
        dense = optional_size(settings, "leading_dense_block_count")
    embedding = Embedding(config, weights)
    layers = [
        PreNormLayer(
            ShortConv(config, weights, i, cache)
            if config.of_layer(KV_HEADS, i).get(KV_HEADS) == 0
            else Attention(config, weights, i, cache, rope, qk_norm=True),
            GatedMLP(config, weights, i) if i < dense else Experts(config, weights, i, scoring="sigmoid"),
        )
        for i in range(config.layers)
    ]
    return Network(embedding, layers, Head(config, weights, embedding, norm="token_embd_norm"))


def from_transformers(config: Settings, architecture: str = "lfm2") -> Conversion:
    conversion = Conversion(
        config, architecture, num_key_value_heads=8, rope_theta=1e6, tie_word_embeddings=True
    )
    config, settings = conversion.config, conversion.settings
    conversion.add_rope()
    conversion.tied = config.flag("tie_embedding", conversion.tied)
    if types := conversion.layer_types("conv", "full_attention"):
        settings[KV_HEADS] = [settings[KV_HEADS] * (kind != "conv") for kind in types]
    elif config.get("full_attn_idxs") is not None:
        attending = config.list_of("full_attn_idxs", int)
        settings[KV_HEADS] = [
            settings[KV_HEADS] * (i in attending) for i in range(min(conversion.layers, 1 << 16))
        ]
    settings["attention.layer_norm_rms_epsilon"] = config.number("norm_eps", 1e-5)
    settings["shortconv.l_cache"] = config.size("conv_L_cache", 3)
    conversion.edit("shortconv.conv.weight", to=entries.squeezed)
    return conversion


def from_moe(config: Settings) -> Conversion:
    conversion = from_transformers(config, "lfm2moe")
    conversion.add_experts(conversion.expert_count())
    dense = 2 if config.get("num_dense_layers") is None else optional_size(config, "num_dense_layers")
    conversion.settings |= {
        "leading_dense_block_count": dense,
        "expert_gating_func": int(ExpertGatingFuncType.SIGMOID),
        "expert_weights_norm": config.flag("norm_topk_prob", True),
    }
    conversion.names["feed_forward.expert_bias"] = "exp_probs_b.bias"
    return conversion
