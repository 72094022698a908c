"""The settings that change a model's results. One that its architecture has not read is refused."""

from collections.abc import Mapping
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
}

TRANSFORMERS: Features = {
    "quantization_config": ("a checkpoint that is already quantized", ()),
    "is_causal": ("attention that is not causal", (True,)),
    "use_bidirectional_attention": ("attention that is not causal", (False, "vision")),
    "rope_interleaved": ("interleaved RoPE", (False,)),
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


def refuse_unread(settings: Settings, features: Features) -> None:
    for key, (feature, harmless) in features.items():
        if unread(settings, key) and settings.get(key) not in (None, *harmless):
            raise settings.unsupported(key, feature)
