"""The towers that Ollama keeps in a model's own file, with the keys and tensor names of an mmproj file."""

from collections.abc import Mapping

from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.vision import qwen3vl
from cera_wgpu.llm.vision.conversion import mmproj, renamed

KINDS = {"gemma3": "gemma3", "qwen35": "qwen3vl_merger", "qwen35moe": "qwen3vl_merger"}
NAMES = {
    r"patch_embed(ding)?\.": "patch_embd.",
    r"(pos_embed|position_embedding)\.": "position_embd.",
    r"post_layernorm|merger\.norm": "post_ln",
    r"v\.merger\.linear_fc1": "mm.0",
    r"v\.merger\.linear_fc2": "mm.2",
    r"mm\.mm_": "mm.",
    r"\.(?:layer_)?norm(\d)": r".ln\1",
    "attn_output": "attn_out",
    r"mlp\.(linear_)?fc1": "ffn_up",
    r"mlp\.(linear_)?fc2": "ffn_down",
}


def projector(settings: Settings, tensors: Mapping[str, Entry]) -> Checkpoint:
    """`settings` are those under the architecture's name."""
    if (kind := KINDS.get(settings.prefix[:-1])) is None:
        raise settings.error(
            "the vision tower in this file is not supported; give an mmproj file as projector"
        )
    vision, tensors = settings.under("vision"), renamed(tensors, NAMES)
    own = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "attention.layer_norm_epsilon": 1e-6}
    own |= {key: vision.get(key) for key in vision.names()}
    own["projection_dim"] = settings.get("embedding_length")
    if kind != "gemma3":
        tensors = qwen3vl.with_frames_apart(tensors)
    return mmproj(kind, own, tensors, settings.origin)
