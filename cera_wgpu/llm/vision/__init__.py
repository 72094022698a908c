"""Vision towers, which turn an image into states that a language model reads in place of tokens."""

from collections.abc import Callable

from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.llm.vision import gemma3, gemma4, lfm2, qwen3vl, smolvlm
from cera_wgpu.llm.vision.conversion import TowerConversion
from cera_wgpu.llm.vision.tower import Tower

TOWERS: dict[str, type[Tower]] = {
    "idefics3": smolvlm.SmolVLM,
    "gemma3": gemma3.Gemma3,
    "gemma4v": gemma4.Gemma4,
    "gemma4uv": gemma4.Unified,
    "qwen3vl_merger": qwen3vl.Qwen3VL,
    "lfm2": lfm2.LFM2,
}
"""By the projector types of llama.cpp's mmproj files."""

MODEL_TYPES: dict[str, Callable[[TowerConversion], None]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), smolvlm.from_transformers),
    "gemma3": gemma3.from_transformers,
    "gemma4": gemma4.from_transformers,
    "gemma4_unified": gemma4.from_unified,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), qwen3vl.from_transformers),
    "lfm2_vl": lfm2.from_transformers,
}


def tower_type(projector: Checkpoint) -> type[Tower]:
    """A file that also has an encoder of sound names each one's type apart."""
    clip = projector.metadata.under("clip")
    key = "vision.projector_type" if clip.get("vision.projector_type") else "projector_type"
    return TOWERS[clip.choice(key, TOWERS, "vision tower")]


def tower_tensors(projector: Checkpoint) -> dict[str, Entry]:
    return tower_type(projector).prepared(projector.metadata.under("clip.vision"), projector.tensors)


def built_tower(projector: Checkpoint, weights: Weights, width: int) -> Tower:
    """`weights` hands out the `tower_tensors`, and `width` is the language model's."""
    settings = projector.metadata.under("clip.vision")
    projector.metadata.expect("clip.use_silu", False, "this activation in a vision tower")
    tower = tower_type(projector)(settings, weights, width)
    tower.check_size(settings)
    return tower
