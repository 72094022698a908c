"""How a tower in transformers' layout becomes an mmproj file's, as llama.cpp's converter would write it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cera_wgpu.formats.table import F32
from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.folder import Folder
from cera_wgpu.llm.checkpoint.quantizing import converted
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.vision.tower import PATCHES, RESAMPLING

TOWER = re.compile(
    r"(model\.)?(visual|vision_(tower|model|embedder)|embed_vision|multi_modal_projector|connector)\."
)
"""Matches the names of a tower's tensors."""

SIGLIP_NAMES = {
    r"vision_(tower\.vision_model|tower|model)\.": "v.",
    r"embeddings\.patch_embedding": "patch_embd",
    r"embeddings\.position_embedding": "position_embd",
    r"encoder\.layers": "blk",
    r"self_attn\.(q|k|v|out)_proj": r"attn_\1",
    r"layer_norm(\d)": r"ln\1",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
    "post_layernorm": "post_ln",
}


class TowerConversion:
    """A family's `from_transformers` fills in `settings`, and renames and edits `tensors`."""

    def __init__(self, folder: Folder, tensors: Mapping[str, Entry]) -> None:
        self.config = folder.settings("config.json")
        self.vision = self.config.section("vision_config")
        # transformers 5 keeps the image processor's settings inside the processor's.
        self.processor = folder.settings("processor_config.json").section("image_processor")
        if not self.processor.values:
            self.processor = folder.settings("preprocessor_config.json")
        self.tensors = {name.removeprefix("model."): entry for name, entry in tensors.items()}
        self.kind = ""
        self.settings: dict[str, Any] = {}
        for key in "num_channels", "in_channels":
            self.vision.expect(key, 3, "an image that is not RGB")
        for key in "hidden_act", "hidden_activation":
            self.vision.expect(key, "gelu_pytorch_tanh", "this activation in a vision tower")
        self.processor.expect("do_resize", True, "an image processor that does not resize")

    def start(self, kind: str, names: Mapping[str, str], normalizes: bool = True) -> None:
        """Renames the tensors by regular expressions, and adds how pixels are scaled."""
        self.kind, self.tensors, processor = kind, renamed(self.tensors, names), self.processor
        rescale = processor.number("rescale_factor", 1 / 255) if processor.flag("do_rescale", True) else 1
        normalizes = processor.flag("do_normalize", normalizes)
        for key, neutral in ("image_mean", 0), ("image_std", 1):
            values = processor.list_of(key, float, int, default=[0.5] * 3) if normalizes else [neutral] * 3
            self.settings[key] = [value / (255 * rescale) for value in values]
        if (number := processor.get("resample")) is not None:
            if not (known := [name for name in RESAMPLING if RESAMPLING[name] == number]):
                raise processor.unsupported("resample", "this resampling")
            self.settings["image_resize_algo"] = known[0]

    def add_sizes(self, width: int, hidden: int, layers: int, heads: int, patch: int, image: int) -> None:
        """The arguments are the defaults of transformers' configuration class."""
        vision = self.vision
        self.settings |= {
            "embedding_length": vision.size("hidden_size", width),
            "feed_forward_length": vision.size("intermediate_size", hidden),
            "block_count": vision.size("depth", vision.size("num_hidden_layers", layers)),
            "attention.head_count": vision.size("num_heads", vision.size("num_attention_heads", heads)),
            "attention.layer_norm_epsilon": vision.number(
                "layer_norm_eps", vision.number("rms_norm_eps", 1e-6)
            ),
            "patch_size": vision.size("patch_size", patch),
            "image_size": vision.size("image_size", image),
        }

    def edit(self, name: str, to: Callable[[Entry], Entry]) -> None:
        if name in self.tensors:
            self.tensors[name] = to(self.tensors[name])

    def put_channels_first(self, name: str, patch: int) -> None:
        """Reorders a tensor's last axis from a patch's (row, column, colour) to (colour, row, column)."""
        if name in self.tensors and self.tensors[name].shape[-1:] == (3 * patch**2,):
            order = np.arange(3 * patch**2).reshape(-1, 3).T.ravel()
            self.tensors[name] = entries.columns(self.tensors[name], order)

    def as_convolution(self) -> None:
        """Turns a linear embedding of patches into the convolution that mmproj files have."""
        patch = self.settings["patch_size"]
        self.put_channels_first(PATCHES, patch)
        if PATCHES in self.tensors and self.tensors[PATCHES].shape[1:] == (3 * patch**2,):
            self.edit(PATCHES, lambda entry: replace(entry, shape=(entry.shape[0], 3, patch, patch)))

    def checkpoint(self, width: int) -> Checkpoint:
        # SigLIP's head pools an image, which no language model needs.
        tensors = {name: entry for name, entry in self.tensors.items() if not name.startswith("v.head.")}
        return mmproj(self.kind, self.settings | {"projection_dim": width}, tensors, self.config.origin)


def renamed(tensors: Mapping[str, Entry], names: Mapping[str, str]) -> dict[str, Entry]:
    """Applies regular expressions to the names, one after the other."""
    for pattern, new in names.items():
        tensors = {re.sub(pattern, new, name): entry for name, entry in tensors.items()}
    return dict(tensors)


def mmproj(
    kind: str, settings: Mapping[str, Any], tensors: Mapping[str, Entry], origin: object
) -> Checkpoint:
    """Returns what an mmproj file would hold. llama.cpp takes only f32 for what is not a matmul's weight."""
    values: dict[str, Any] = {"general.architecture": "clip", "general.type": "mmproj"}
    values |= {"clip.projector_type": kind, "clip.has_vision_encoder": True, "clip.use_gelu": True}
    values |= {f"clip.vision.{key}": value for key, value in settings.items()}
    others = {
        name: converted(name, entry, F32)
        for name, entry in tensors.items()
        if (len(entry.shape) != 2 or "_embd" in name) and entry.format in entries.FLOATS
    }
    return Checkpoint(Settings(values, origin), {**tensors, **others})
