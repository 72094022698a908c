"""A model's RoPE, from its settings."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import LimitError
from cera_wgpu.kernels.cache import LARGEST_HEAD
from cera_wgpu.llm.checkpoint import yarn
from cera_wgpu.llm.checkpoint.config import Config, optional_number
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.rope import Rotation, base_frequencies
from cera_wgpu.runtime.device import Device


class LongRope(Rotation):
    """Has a second row of frequencies, for all tokens of a sequence that is longer than `short_context`."""

    def __init__(
        self, frequencies: NDArray[Any], pairing: str, device: Device, magnitude: float, short_context: int
    ) -> None:
        super().__init__(frequencies, pairing, device, magnitude)
        self.short_context = short_context


def plain_rope(config: Config, weights: Weights, base: float) -> Rotation:
    """Returns an unscaled RoPE that pairs the halves of whole heads."""
    return Rotation(_frequencies(config, config.head_size, base), "halves", weights.device)


def rope_of(
    config: Config,
    weights: Weights,
    pairing: str = "halves",
    *,
    partial: bool = False,
    truncate: bool = True,
    yarn_magnitude: float | None = None,
) -> Rotation:
    """`partial` lets the file ask for only a part of each head, and the last two are YaRN's defaults."""
    settings, scaling = config.settings, config.settings.under("rope.scaling")
    if not partial:
        settings.expect("rope.dimension_count", config.head_size, "partial RoPE")
    size, base = (
        settings.size("rope.dimension_count", config.head_size),
        settings.number("rope.freq_base", 1e4),
    )
    frequencies, magnitude = _frequencies(config, size, base), scaling.number("attn_factor", 1.0)

    # llama.cpp's rules: a factor without a type is linear, and a factor of 0 is none.
    key = "rope.scale_linear" if scaling.get("factor") is None else "rope.scaling.factor"
    kind, factor = scaling.text("type", "linear"), optional_number(settings, key) or 1.0
    if kind == "linear":
        frequencies /= factor
    elif kind == "yarn":
        slowed = yarn.ramp(settings, size, base, truncate)
        frequencies *= 1 - slowed + slowed / factor
        magnitude *= yarn.magnitude(settings, factor, yarn_magnitude)
    elif kind != "none" and not (kind == "longrope" and "rope_factors_long.weight" in weights):
        raise scaling.unsupported("type", f"the RoPE scaling {kind!r:.80}")

    def divided(name: str) -> NDArray[Any]:
        divisors = weights.values(name, size // 2)
        if not (np.isfinite(divisors) & (divisors > 0)).all():
            raise settings.error(f"{name} must hold positive numbers")
        return np.asarray(frequencies / divisors)

    if "rope_factors_long.weight" in weights:
        both = np.stack([divided(f"rope_factors_{length}.weight") for length in ("short", "long")])
        return LongRope(both, pairing, weights.device, magnitude, scaling.size("original_context_length"))
    sections = settings.list_of("rope.dimension_sections", int, default=[])
    if "rope_freqs.weight" in weights:
        frequencies = divided("rope_freqs.weight")
    rope = Rotation(frequencies, pairing, weights.device, magnitude)
    rope.sections = tuple(min(max(n, 0), size) for n in [*sections, 0, 0, 0][:3]) if sections else ()
    return rope


def _frequencies(config: Config, size: int, base: float) -> NDArray[Any]:
    if config.head_size > LARGEST_HEAD:
        raise LimitError(f"attention takes a head size up to {LARGEST_HEAD}, got {config.head_size}")
    if size % 2 or not 0 < size <= config.head_size:
        raise config.settings.error(f"RoPE cannot rotate {size} elements of a head of {config.head_size}")
    return base_frequencies(size, base)
