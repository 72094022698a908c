"""YaRN, which stretches RoPE to a longer context by slowing its low frequencies."""

from math import ceil, floor, isclose, log, pi
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.llm.checkpoint.settings import Settings

USUAL_BETAS = 32.0, 1.0
LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"


def usual_magnitude(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * log(max(factor, 1))


def stretch(settings: Settings) -> float:
    """Returns YaRN's factor, or 1 for a model without it."""
    scaled = settings.get("rope.scaling.type") == "yarn" and settings.get("rope.scaling.factor")
    return settings.number("rope.scaling.factor") if scaled else 1.0


def magnitude(settings: Settings, factor: float, default: float | None = None) -> float:
    """Returns what the rotated Q and K are multiplied by. `settings` are a GGUF's, under its architecture.

    llama.cpp's converter writes two settings to `yarn_attn_factor`: transformers' `attention_factor`, which
    replaces the usual magnitude, and vLLM's `attn_factor`, which multiplies it. Models use the second to
    cancel the usual magnitude, as 0.878 does for a factor of 4, so that is how it is told from the first.

    `default` is an architecture's own rule in place of the usual magnitude.
    """
    usual = usual_magnitude(factor)
    stated = settings.number("rope.scaling.yarn_attn_factor", default or usual)
    return stated * usual if not default and isclose(stated * usual, 1, abs_tol=1e-3) else stated


def ramp(settings: Settings, size: int, base: float, truncate: bool) -> NDArray[Any]:
    """Returns how far each pair is slowed: 0 if it turns often in the original context, and 1 if seldom.

    `truncate` says whether the ramp's ends are rounded to whole pairs, where the file does not.
    """
    if base <= 1:
        raise settings.error(f"YaRN needs a RoPE base above 1, got {base}")
    scaling = settings.under("rope.scaling")
    original = scaling.size("original_context_length", settings.size("context_length"))
    turns = map(scaling.number, ("yarn_beta_fast", "yarn_beta_slow"), USUAL_BETAS)
    low, high = (size * (log(original / (2 * pi)) - log(count)) / (2 * log(base)) for count in turns)
    if scaling.flag("yarn_truncate", truncate):
        low, high = floor(low), ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    return np.asarray(np.clip((np.arange(size // 2) - low) / (high - low or 0.001), 0, 1))
