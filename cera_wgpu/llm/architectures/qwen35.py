"""Qwen3.5, dense or with experts: three gated delta nets, and then a layer of gated attention, in turn."""

from functools import partial

import numpy as np

from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.blocks import (
    Attention,
    Cache,
    Embedding,
    GatedDeltaNet,
    Head,
    Network,
    PreNormLayer,
    feed_forward,
    generating_layers,
    rope_of,
    with_guesser,
)
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.config import Config, optional_size
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.rope import Rotation

RECURRENT = "attention.recurrent_layers"
GUESSING = {
    "mtp.layers.0.": "",
    "mtp.fc.": "eh_proj.",
    "mtp.pre_fc_norm_embedding.": "enorm.",
    "mtp.pre_fc_norm_hidden.": "hnorm.",
    "mtp.norm.": "shared_head.norm.",
}


def network(config: Config, weights: Weights, cache: Cache) -> Network:
    rope = rope_of(config, weights, partial=True)
    embedding, generating = Embedding(config, weights), generating_layers(config, weights)

    def layer(i: int) -> PreNormLayer:
        return PreNormLayer(
            GatedDeltaNet(config, weights, i, cache)
            if i in generating and _is_recurrent(config, i)
            else _gated_attention(config, weights, i, cache, rope),
            feed_forward(config, weights, i, norm="post_attention_norm", shared=True),
        )

    layers = list(map(layer, generating))
    return with_guesser(
        Network(embedding, layers, Head(config, weights, embedding)), config, weights, cache, layer
    )


def _is_recurrent(config: Config, layer: int) -> bool:
    if config.settings.get(RECURRENT) is not None:
        return bool(config.of_layer(RECURRENT, layer).get(RECURRENT))
    return (layer + 1) % config.settings.size("full_attention_interval", 4) != 0


def _gated_attention(config: Config, weights: Weights, layer: int, cache: Cache, rope: Rotation) -> Attention:
    """Each head's rows of Q are followed by those of its gate."""
    query, gate, size = f"blk.{layer}.attn_q.weight", f"blk.{layer}.attn_gate.weight", config.head_size
    keys = {f"blk.{layer}.attn_{name}.weight": config.kv_heads(layer) * size for name in "kv"}
    weights.unfuse(f"blk.{layer}.attn_qkv.weight", {query: 2 * config.heads * size} | keys, config.width)
    rows = np.arange(weights.rows(query))
    parts = {query: rows[rows // size % 2 == 0], gate: rows[rows // size % 2 == 1]}
    weights.split(query, (2 * config.heads * size, config.width), parts)
    return Attention(config, weights, layer, cache, rope, qk_norm=True, gate=True)


def from_transformers(config: Settings, architecture: str = "qwen35") -> Conversion:
    conversion = Conversion(config, architecture, head_dim=256, partial_rotary_factor=0.25)
    conversion.add_rope(partial=True)
    config.expect("attn_output_gate", True, "attention without its gate")
    if types := conversion.layer_types("linear_attention", "full_attention"):
        conversion.settings[RECURRENT] = [kind == "linear_attention" for kind in types]
    key_heads, key_size = config.size("linear_num_key_heads", 16), config.size("linear_key_head_dim", 128)
    heads, size = config.size("linear_num_value_heads", 32), config.size("linear_value_head_dim", 128)
    conversion.add_sections(11, 11, 10)
    conversion.settings |= {
        "full_attention_interval": config.size("full_attention_interval", 4),
        "ssm.conv_kernel": config.size("linear_conv_kernel_dim", 4),
        "ssm.group_count": key_heads,
        "ssm.state_size": key_size,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * size,
    }
    conversion.names = {"linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias"}
    if optional_size(config, "mtp_num_hidden_layers"):
        conversion.guessing = GUESSING
    conversion.edit(".ssm_a", to=lambda entry: entries.mapped(entry, lambda logs: -np.exp(logs)))
    conversion.edit("ssm_conv1d.weight", "ffn_gate_inp_shexp.weight", to=entries.squeezed)
    norms = "output", "attn", "attn_q", "attn_k", "post_attention"
    endings = [f"{name}_norm.weight" for name in (*norms, "shared_head")]
    conversion.edit(*endings, ".enorm.weight", ".hnorm.weight", to=entries.plus_one)
    if heads > key_heads and heads % key_heads == 0:
        _spread_value_heads(conversion, key_heads, 2 * key_heads * key_size, heads, size)
    return conversion


def _spread_value_heads(conversion: Conversion, key_heads: int, keys: int, heads: int, size: int) -> None:
    """transformers has a key head's value heads side by side. In GGUF, head h uses key head h % key_heads."""

    def order(before: int, each: int) -> entries.Indices:
        spread = np.arange(heads * each).reshape(key_heads, -1, each).swapaxes(0, 1).ravel()
        return np.concatenate([np.arange(before), before + spread])

    def output(entry: Entry) -> Entry:
        return entries.columns(entry, order(0, size)) if entry.shape[-1:] == (heads * size,) else entry

    for before, each, *endings in (
        (keys, size, "attn_qkv.weight", "ssm_conv1d.weight"),
        (0, size, "attn_gate.weight"),
        (0, 1, "ssm_alpha.weight", "ssm_beta.weight", ".ssm_a", "ssm_dt.bias"),
    ):
        conversion.reorder_rows(*endings, count=before + heads * each, order=partial(order, before, each))
    conversion.edit("ssm_out.weight", to=output)


def from_moe(config: Settings) -> Conversion:
    conversion = from_transformers(config, "qwen35moe")
    conversion.add_experts(conversion.expert_count())
    conversion.settings["expert_shared_feed_forward_length"] = config.size(
        "shared_expert_intermediate_size", 512
    )
    return conversion
