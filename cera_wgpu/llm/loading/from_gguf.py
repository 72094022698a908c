"""A checkpoint from a GGUF file's metadata and tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.architectures import ARCHITECTURES
from cera_wgpu.llm.loading.checkpoint import Checkpoint, Config
from cera_wgpu.llm.loading.quantizing import FLOATS, floats
from cera_wgpu.llm.loading.settings import Settings

DIVISORS = "rope_freqs.weight"


def gguf_checkpoint(metadata: Settings, entries: Mapping[str, Entry]) -> Checkpoint:
    architecture = metadata.choice("general.architecture", ARCHITECTURES, "architecture")
    model = metadata.under(architecture)
    width, heads = model.size("embedding_length"), model.size("attention.head_count")
    head_size = model.size("attention.key_length", width // heads)
    context = model.size("context_length")

    model.expect("expert_count", 0, "a mixture of experts")
    model.expect("attention.causal", True, "attention that is not causal")
    model.expect("attention.value_length", head_size, "a value size other than the key size")
    model.expect("rope.dimension_count", head_size, "partial RoPE")
    model.expect("rope.scaling.attn_factor", 1, "a RoPE attention factor")
    model.expect("attention.max_alibi_bias", 0, "ALiBi")
    model.expect("attention.clamp_kqv", 0, "clamping")
    model.expect("hidden_activation", "silu", "an activation other than SiLU")
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        model.expect(key, 0, "soft capping")
    for key in ("attention.scale", "embedding_scale", "residual_scale", "logit_scale"):
        model.expect(key, 0, "an extra scale")
    if model.get("attention.sliding_window") and model.size("attention.sliding_window") < context:
        raise model.unsupported("attention.sliding_window", "a sliding window")

    for key in metadata.values:
        if key.startswith("prism.hadamard."):
            raise metadata.unsupported(key, "a Hadamard rotation of the activations")

    tensors = dict(entries)
    config = Config(
        architecture=architecture,
        layers=model.size("block_count"),
        width=width,
        heads=heads,
        kv_heads=model.size("attention.head_count_kv", heads),
        head_size=head_size,
        context=context,
        eps=model.number("attention.layer_norm_rms_epsilon"),
        rope_base=model.number("rope.freq_base", 10000.0),
        # llama.cpp's converter reorders the rows of Llama's queries and keys, and leaves Qwen's alone.
        rope_pairing="adjacent" if architecture == "llama" else "halves",
        rope_scaling=_scaling(model, tensors.pop(DIVISORS, None), head_size),
    )
    return Checkpoint(config, tensors)


def _scaling(model: Settings, stored: Entry | None, head_size: int) -> dict[str, Any] | None:
    """llama.cpp's rules: a factor without a type is linear, and a factor of 0 is none."""
    kind = model.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear"):
        raise model.unsupported("rope.scaling.type", f"the RoPE scaling {kind!r:.80}")
    key = "rope.scale_linear" if model.get("rope.scaling.factor") is None else "rope.scaling.factor"
    factor = model.number(key) if kind == "linear" and model.get(key) else 1.0
    if stored is None:
        return None if factor == 1 else {"type": "linear", "factor": factor}
    if stored.shape != (head_size // 2,) or stored.format not in FLOATS:
        raise model.error(f"{DIVISORS} must be {head_size // 2} floats, got {stored.format} {stored.shape}")
    divisors = floats(stored, 0, head_size // 2).astype(np.float64) * factor
    if not (np.isfinite(divisors) & (divisors > 0)).all():
        raise model.error(f"{DIVISORS} must hold positive numbers")
    return {"type": "divisors", "divisors": tuple(divisors.tolist())}
