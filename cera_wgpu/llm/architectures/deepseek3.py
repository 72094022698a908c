"""DeepSeek-V3, and Moonlight and GLM-4.7-Flash like it: latent attention, and many small experts.

The first layers have a dense MLP. The others have experts, beside one that every token shares.
"""

from dataclasses import replace

import numpy as np
from gguf import ExpertGatingFuncType

from cera_wgpu.errors import FormatError
from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.blocks import (
    Cache,
    Embedding,
    Experts,
    GatedMLP,
    Head,
    LatentAttention,
    Network,
    PreNormLayer,
    generating_layers,
    rope_of,
    with_guesser,
)
from cera_wgpu.llm.blocks.experts import expert_groups
from cera_wgpu.llm.blocks.latent import latent_rank
from cera_wgpu.llm.checkpoint import entries, yarn
from cera_wgpu.llm.checkpoint.config import Config, optional_number, optional_size
from cera_wgpu.llm.checkpoint.conversion import MSCALES, Conversion
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights

SIZES = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "n_shared_experts": 1}
DEEPSEEK = SIZES | {"q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128}
DEEPSEEK_ROUTER = {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3}
FLASH = SIZES | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
SCORINGS = {ExpertGatingFuncType.SOFTMAX: "softmax", ExpertGatingFuncType.SIGMOID: "sigmoid"}


def network(config: Config, weights: Weights, cache: Cache) -> Network:
    """YaRN's magnitude, squared, can go on the whole of each score and not only on its rotated part."""
    settings = config.settings
    if settings.get("attention.key_length_mla") is None:
        raise settings.error(
            "this early layout of latent attention is not supported; convert the model again"
        )
    mscale = 10 * (optional_number(settings, yarn.LOG_MULTIPLIER) or 0)
    scale = yarn.usual_magnitude(yarn.stretch(settings), mscale) ** 2
    rotated = replace(config, head_size=settings.size("rope.dimension_count"))
    rope = rope_of(rotated, weights, "adjacent", yarn_magnitude=1.0 if mscale else None)
    embedding = Embedding(config, weights)

    def layer(i: int) -> PreNormLayer:
        return PreNormLayer(LatentAttention(config, weights, i, cache, rope, scale), mlp(config, weights, i))

    layers = list(map(layer, generating_layers(config, weights)))
    return with_guesser(
        Network(embedding, layers, Head(config, weights, embedding)), config, weights, cache, layer
    )


def mlp(config: Config, weights: Weights, layer: int, norm: str = "ffn_norm") -> Experts | GatedMLP:
    """Some files do not name the scoring. Only a router with the sigmoid has a bias to choose by."""
    settings = config.settings
    biased = f"blk.{layer}.exp_probs_b.bias" in weights
    kind = optional_size(settings, "expert_gating_func")
    if kind and kind not in SCORINGS:
        raise settings.unsupported("expert_gating_func", "this scoring of experts")
    if f"blk.{layer}.ffn_gate_inp.weight" not in weights:
        return GatedMLP(config, weights, layer, norm=norm)
    scoring = SCORINGS[ExpertGatingFuncType(kind)] if kind else "sigmoid" if biased else "softmax"
    return Experts(config, weights, layer, norm=norm, scoring=scoring, shared=True, grouped=True)


def add_experts(conversion: Conversion, module: str = "mlp") -> None:
    """Adds the settings of a router like DeepSeek-V3's, and leaves out the layers that guess tokens ahead."""
    config = conversion.config
    config.expect("scoring_func", "sigmoid", "this scoring of experts")
    config.expect("topk_method", "noaux_tc", "this choice of experts")
    config.expect("moe_layer_freq", 1, "a dense layer among layers of experts")
    count = conversion.expert_count() or config.size("n_routed_experts")
    conversion.add_experts(count)
    groups = expert_groups(config, count, conversion.settings["expert_used_count"], "n_group", "topk_group")
    conversion.settings |= dict(zip(("expert_group_count", "expert_group_used_count"), groups)) | {
        "expert_gating_func": int(ExpertGatingFuncType.SIGMOID),
        "expert_shared_count": config.size("n_shared_experts", 1),
        "expert_weights_norm": config.flag("norm_topk_prob", True),
        "expert_weights_scale": config.number("routed_scaling_factor", 1.0),
    }
    conversion.names[f"{module}.gate.e_score_correction_bias"] = "exp_probs_b.bias"
    guessing = min(
        max(optional_size(config, key) for key in ("num_nextn_predict_layers", "num_mtp_layers")), 8
    )
    conversion.unused = tuple(f"model.layers.{conversion.layers + i}." for i in range(guessing))
    conversion.guessing = dict.fromkeys(conversion.unused[:1], "")


def from_transformers(config: Settings) -> Conversion:
    conversion = _with_latents(Conversion(config, "deepseek2", **DEEPSEEK, **DEEPSEEK_ROUTER))
    conversion.settings["leading_dense_block_count"] = optional_size(
        conversion.config, "first_k_dense_replace"
    )
    return conversion


def from_flash(config: Settings) -> Conversion:
    defaults = FLASH | {"routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5}
    conversion = _with_latents(Conversion(config, "deepseek2", **defaults))
    kinds = config.list_of("mlp_layer_types", str, default=["dense"])
    if "dense" in kinds[(dense := kinds.count("dense")) :]:
        raise config.unsupported("mlp_layer_types", "a dense layer among layers of experts")
    conversion.settings["leading_dense_block_count"] = dense
    return conversion


def _with_latents(conversion: Conversion) -> Conversion:
    config, heads = conversion.config, conversion.heads
    config.expect("attention_bias", False, "a bias in latent attention")
    rank, plain, value_size = (
        latent_rank(config, "kv_lora_rank"),
        *map(config.size, ("qk_nope_head_dim", "v_head_dim")),
    )
    conversion.head_size = rotated = config.size("qk_rope_head_dim")
    conversion.settings |= {
        "attention.head_count_kv": 1,
        "attention.key_length": rank + rotated,
        "attention.value_length": rank,
        "attention.key_length_mla": plain + rotated,
        "attention.value_length_mla": value_size,
        "attention.kv_lora_rank": rank,
        "attention.q_lora_rank": optional_size(config, "q_lora_rank"),
    }
    _add_rope(conversion)
    add_experts(conversion)

    def keys_and_values(name: str, entry: Entry) -> dict[str, Entry]:
        if entry.shape != (shape := (heads * (plain + value_size), rank)):
            raise FormatError(
                f"tensor {name!r:.80} has shape {entry.shape}, and the model's sizes need {shape}"
            )
        stack = replace(entry, shape=(heads, plain + value_size, rank))
        keys, values = (
            entries.rows(stack, rows) for rows in np.split(np.arange(plain + value_size), [plain])
        )
        return {name.replace("kv_b", "k_b"): entries.transposed(keys), name.replace("kv_b", "v_b"): values}

    conversion.edits.append((("attn_kv_b.weight",), keys_and_values))
    if not config.flag("rope_interleave", True) and rotated % 2 == 0:
        _pair_ends(conversion, heads, plain, "attn_q.weight", "attn_q_b.weight")
        _pair_ends(conversion, 1, rank, "attn_kv_a_mqa.weight")
    return conversion


def _add_rope(conversion: Conversion) -> None:
    conversion.add_rope(own=MSCALES)
    settings, rope = conversion.settings, conversion.rope_parameters()
    if mscale := optional_number(rope, "mscale_all_dim"):
        if settings.get("rope.scaling.type") != "yarn":
            raise rope.unsupported("mscale_all_dim", "this setting without YaRN")
        settings[yarn.LOG_MULTIPLIER] = mscale / 10
        # With that key, the factor multiplies 1 and not the usual magnitude.
        settings["rope.scaling.attn_factor"] *= yarn.usual_magnitude(settings["rope.scaling.factor"])


def _pair_ends(conversion: Conversion, heads: int, before: int, *endings: str) -> None:
    """Puts the elements of each of RoPE's pairs side by side, in the rows that end each head."""
    size = before + conversion.head_size

    def order() -> entries.Indices:
        rows = np.arange(heads * size).reshape(heads, size)
        pairs = rows[:, before:].reshape(heads, 2, -1).swapaxes(1, 2).reshape(heads, -1)
        return np.hstack([rows[:, :before], pairs]).ravel()

    conversion.reorder_rows(*endings, count=heads * size, order=order)
