"""Granite, dense or with experts: Llama with scales on the embedding, scores, blocks and logits.

In Granite 4's hybrids, most layers have Mamba-2 in place of attention.
"""

from dataclasses import replace

from cera_wgpu.llm.architectures import llama
from cera_wgpu.llm.blocks import (
    Attention,
    Block,
    Cache,
    Embedding,
    Head,
    Mamba2,
    Network,
    PreNormLayer,
    feed_forward,
    rope_of,
)
from cera_wgpu.llm.blocks.mamba import MambaSizes, add_mamba
from cera_wgpu.llm.checkpoint.config import Config, optional_number, optional_size
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights

KV_HEADS = "attention.head_count_kv"  # 0 for a layer of Mamba-2
ATTENTION = "attention", "full_attention"
SCALES = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def network(config: Config, weights: Weights, cache: Cache) -> Network:
    """The paper adds r * block(x) to x. The states here are x / r, so that the blocks need no scale.

    The norms give the same results for them once their epsilon is divided by r².
    """
    settings, eps = config.settings, config.eps
    embedding_scale, scale, residual, logit = (optional_number(settings, key) for key in SCALES)
    config = replace(config, eps=config.eps / (residual or 1) / (residual or 1))
    rope = rope_of(config, weights, "adjacent") if settings.flag("rope.scaling.finetuned", True) else None

    def mixer(i: int) -> Block:
        if config.of_layer(KV_HEADS, i).get(KV_HEADS) == 0:
            return Mamba2(config, weights, i, cache, eps)
        return Attention(config, weights, i, cache, rope, bias=f"blk.{i}.attn_q.bias" in weights, scale=scale)

    embedding = Embedding(config, weights, scale=(embedding_scale or 1) / (residual or 1))
    layers = [
        PreNormLayer(mixer(i), feed_forward(config, weights, i, shared=True)) for i in range(config.layers)
    ]
    return Network(embedding, layers, Head(config, weights, embedding, scale=1 / (logit or 1)))


def from_transformers(config: Settings) -> Conversion:
    conversion = llama.from_transformers(config, "granite")
    config = conversion.config
    conversion.settings |= {key: config.number(name, 1.0) for key, name in SCALES.items()}
    shared = ""  # Granite 4 calls its only MLP the shared one
    if experts := conversion.expert_count():
        conversion.architecture, shared = "granitemoe", "_shexp"
        conversion.add_experts(experts)
        conversion.settings["expert_shared_feed_forward_length"] = optional_size(
            config, "shared_intermediate_size"
        )
    conversion.names = {
        "block_sparse_moe.input_linear.weight": "ffn_gate_up_exps.weight",
        "block_sparse_moe.output_linear.weight": "ffn_down_exps.weight",
        "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
        "shared_mlp.input_linear.weight": f"ffn_gate_up{shared}.weight",
        "shared_mlp.output_linear.weight": f"ffn_down{shared}.weight",
    }
    conversion.halve(f"gate_up{shared}.weight", f"gate{shared}.weight", f"up{shared}.weight")
    return conversion


def from_hybrid(config: Settings) -> Conversion:
    """Granite 4's class also has Mamba layers, which some of its models do without."""
    conversion = from_transformers(config)
    settings = conversion.settings
    types = conversion.layer_types(*ATTENTION, "mamba", "linear_attention")
    attends = [kind in ATTENTION for kind in types] if types else [False] * min(conversion.layers, 1 << 16)
    settings["rope.scaling.finetuned"] = config.get("position_embedding_type") == "rope"
    if not all(attends):
        conversion.architecture = "granitehybrid"
        settings[KV_HEADS] = [settings[KV_HEADS] * attending for attending in attends]
        sizes = MambaSizes(
            heads=config.size("mamba_n_heads", 128),
            inner=config.size("mamba_expand", 2) * conversion.width,
            groups=config.size("mamba_n_groups", 1),
            state=config.size("mamba_d_state", 256),
            taps=config.size("mamba_d_conv", 4),
        )
        add_mamba(conversion, "mamba", sizes)
    return conversion
