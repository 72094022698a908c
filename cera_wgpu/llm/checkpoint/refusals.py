"""The settings that change a model's results. One that its architecture has not read is refused."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from cera_wgpu.llm.checkpoint.settings import Settings

Features = Mapping[str, tuple[str, tuple[object, ...]]]
"""For each key, what it stands for, and the values that change nothing."""

GGUF: Features = {
    "expert_count": ("a mixture of experts", (0,)),
    "expert_group_count": ("a choice among groups of experts", (0, 1)),
    "expert_gating_func": ("this scoring of experts", (0, 1)),
    "expert_weights_scale": ("a scale of the experts' weights", (0, 1)),
    "attention.causal": ("attention that is not causal", (True,)),
    "attention.max_alibi_bias": ("ALiBi", (0,)),
    "attention.clamp_kqv": ("clamping", (0,)),
    "attention.rope_pattern": ("a layer without RoPE", ()),
    "attention.scale": ("an extra scale", (0,)),
    "attention.shared_kv_layers": ("sharing keys and values among layers", (0,)),
    "hidden_activation": ("this activation", ("silu",)),
    "attn_logit_softcapping": ("soft capping", (0,)),
    "final_logit_softcapping": ("soft capping", (0,)),
    "embedding_scale": ("an extra scale", (0,)),
    "residual_scale": ("an extra scale", (0,)),
    "logit_scale": ("an extra scale", (0,)),
    "swiglu_clamp": ("clamping", (0,)),
    "swiglu_clamp_exp": ("clamping", (0,)),
    "swiglu_clamp_shexp": ("clamping", (0,)),
    "rope.scaling.yarn_log_multiplier": ("this form of YaRN", (0,)),
    "rope.scaling.yarn_ext_factor": ("this form of YaRN", (1,)),
    "rope.scaling.alpha": ("NTK scaling of RoPE", (0, 1)),
    "rope.freq_scale": ("this scaling of RoPE", (1,)),
    "rope.partial_rotary_factor": ("partial RoPE", (1,)),
    "rope.section_order": ("this order of RoPE's sections", ("tyxz",)),
    "attention.temperature_scale": ("a scale that grows with the position", (0,)),
}

TRANSFORMERS: Features = {
    "quantization_config": ("a checkpoint that is already quantized", ()),
    "is_causal": ("attention that is not causal", (True,)),
    "use_bidirectional_attention": ("attention that is not causal", (False, "vision")),
    "rope_interleaved": ("interleaved RoPE", (False,)),
    "use_rope": ("attention without RoPE", (True,)),
    "rotary_pct": ("partial RoPE", (1,)),
    "hidden_act": ("this activation", ("silu", "swish")),
    "num_experts": ("a mixture of experts", (0,)),
    "num_local_experts": ("a mixture of experts", (0,)),
    "decoder_sparse_step": ("a dense layer among layers of experts", (1,)),
    "mlp_only_layers": ("a dense layer among layers of experts", ([],)),
    "routed_scaling_factor": ("a scale of the experts' weights", (1,)),
    "attn_logit_softcapping": ("soft capping", (0,)),
    "final_logit_softcapping": ("soft capping", (0,)),
    "conv_bias": ("a bias in a convolution layer", (False,)),
}

# A key with one of these words is about positions. It must be read, be in a table above, or be listed below.
POSITIONS = re.compile(r"(?<![a-z])(m?rope|rotary|yarn|window|sliding|swa)(?![a-z])")
OTHER_NETWORKS = ("vision", "audio", "mm.")
# These only qualify other keys, or divide RoPE among an image's axes, which are all equal for text.
GGUF_POSITIONS = {
    *GGUF,
    *(f"rope.{key}" for key in ("freq_base", "dimension_count", "dimension_sections", "scale_linear")),
    *(
        f"rope.scaling.{key}"
        for key in ("type", "factor", "attn_factor", "original_context_length", "finetuned")
    ),
    *(f"rope.scaling.yarn_{key}" for key in ("attn_factor", "beta_fast", "beta_slow", "truncate")),
    *(f"{start}mrope_{end}" for start in ("", "rope.") for end in ("section", "sections", "interleaved")),
}
TRANSFORMERS_POSITIONS = {
    *TRANSFORMERS,
    *("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "_sliding_window_pattern"),
}
ROPE_PARAMETERS = {
    *(
        "type",
        "rope_type",
        "rope_theta",
        "partial_rotary_factor",
        "factor",
        "original_max_position_embeddings",
    ),
    *("low_freq_factor", "high_freq_factor", "long_factor", "short_factor", "finetuned"),
    *("attention_factor", "attn_factor", "beta_fast", "beta_slow", "truncate", "extrapolation_factor"),
    *("mscale", "mscale_all_dim", "mrope_section", "mrope_interleaved"),
}


class _Noted(dict[str, Any]):
    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def get(self, key: str, default: Any = None, /) -> Any:
        self.read.add(key)
        return super().get(key, default)


def noting(settings: Settings) -> Settings:
    """Returns settings that remember which keys are read."""
    return replace(settings, values=_Noted(settings.values))


def unread(settings: Settings, key: str) -> bool:
    return not isinstance(settings.values, _Noted) or settings.prefix + key not in settings.values.read


def pass_over(settings: Settings, *keys: str) -> None:
    """Counts settings as read, so that they are not refused in a model on which they have no effect."""
    for key in keys:
        settings.get(key)


def refuse_unread(settings: Settings, features: Features) -> None:
    """Raises for a listed setting that has an effect, if the architecture did not read it."""
    for key, (feature, harmless) in features.items():
        if unread(settings, key) and settings.get(key) not in (None, *harmless):
            raise settings.unsupported(key, feature)


def refuse_unknown_positions(settings: Settings, known: Collection[str]) -> None:
    """Raises for a setting of RoPE or of a window that is neither read, `known` nor turned off."""
    for key in settings.names():
        if not POSITIONS.search(key) or key in known or key.startswith(OTHER_NETWORKS):
            continue
        # A value for the window layers changes nothing if the other layers have it too.
        usual = settings.get(key.removesuffix("_swa")) if key.endswith("_swa") else None
        if unread(settings, key) and (value := settings.get(key)) not in (None, usual) and value is not False:
            raise settings.unsupported(key, "this setting of RoPE or of a window")


def refuse_unknown_parameters(rope: Settings, own: Collection[str] = ()) -> None:
    """Raises for an unknown key among config.json's RoPE parameters. The caller reads those in `own`."""
    for key in rope.names():
        if key not in ROPE_PARAMETERS and key not in own and rope.get(key) is not None:
            raise rope.unsupported(key, "this setting of RoPE")
