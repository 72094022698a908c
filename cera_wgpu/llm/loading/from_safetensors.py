"""A checkpoint from a folder in transformers' layout: config.json and safetensors files."""

import re
from collections import defaultdict
from dataclasses import replace

import gguf
import numpy as np

from cera_wgpu.errors import FormatError, MissingTensorError
from cera_wgpu.formats.table import F32
from cera_wgpu.formats.transfer import PIECE_BYTES
from cera_wgpu.io.entry import Entry
from cera_wgpu.io.safetensors import BYTES, FLOATS, Dtypes, open_safetensors
from cera_wgpu.llm.architectures import ENCODER_TYPES, MODEL_TYPES
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.entries import joined
from cera_wgpu.llm.checkpoint.folder import Folder
from cera_wgpu.llm.checkpoint.quantizing import converted
from cera_wgpu.llm.checkpoint.refusals import (
    TRANSFORMERS,
    TRANSFORMERS_POSITIONS,
    refuse_unknown_positions,
    refuse_unread,
    unread,
)
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.loading.peft import CONFIG

INDEX = "model.safetensors.index.json"
# Encoders of images and sound, layers that only guess tokens ahead, and old checkpoints' RoPE frequencies.
UNUSED = re.compile(
    r"(model\.)?(visual|(vision|audio)_(tower|model|embedder)|embed_(vision|audio)|multi_modal_projector|connector|mtp)\."
    r"|.*rotary_emb\.inv_freq$"
)
BODY = re.compile(r"^(model|backbone)\.")
LAYER = re.compile(r"layers\.(\d{1,9})\.(.+)")
EXPERT = re.compile(r"(?:\w+\.)?experts\.(?:(\d{1,9})\.)?(w[123]|\w+_proj)(?:[._](weight|bias))?")
SAMPLE_BYTES = 4096  # of two remote matrices, which count as equal if they start alike
MIXTRAL_NAMES = {"w1": "gate", "w2": "down", "w3": "up"}


def safetensors_config(folder: Folder) -> Conversion:
    """Reads config.json, which can be refused before the weights are downloaded."""
    if CONFIG in folder.files and "config.json" not in folder.files:
        base = folder.settings(CONFIG).get("base_model_name_or_path")
        raise FormatError(
            f"{folder.name} holds only an adapter; give it as lora= or --lora to its model, {base!r:.200}"
        )
    folder.path("config.json")
    outer = folder.settings("config.json")
    config = outer.section("text_config") if outer.get("text_config") else outer
    # The error for an unknown type lists the encoders too, which load only on their own and not as a part.
    known = MODEL_TYPES if config.get("model_type") in ENCODER_TYPES else [*MODEL_TYPES, *ENCODER_TYPES]
    conversion = MODEL_TYPES[config.choice("model_type", known, "architecture")](config)
    _refuse_window(conversion)
    refuse_unread(conversion.config, TRANSFORMERS)
    refuse_unknown_positions(conversion.config, TRANSFORMERS_POSITIONS)
    if config is not outer:
        refuse_unread(outer, TRANSFORMERS)
        conversion.tied = outer.flag("tie_word_embeddings", conversion.tied)
    return conversion


def _refuse_window(conversion: Conversion) -> None:
    """Refuses a window that the architecture lacks. Qwen's files state one even if no layer uses it."""
    config = conversion.config
    if not unread(config, "layer_types"):
        return
    if config.get("layer_types") is not None:
        if set(config.list_of("layer_types", str)) - {"full_attention"}:
            raise config.unsupported("layer_types", "a sliding window, or another kind of layer,")
    elif unread(config, "sliding_window") and config.flag("use_sliding_window", True):
        first = config.size("max_window_layers") if config.get("max_window_layers") else 0
        if (
            first < conversion.layers
            and config.size("sliding_window", conversion.context) < conversion.context
        ):
            raise config.unsupported("sliding_window", "a sliding window")


def safetensors_checkpoint(folder: Folder, conversion: Conversion) -> Checkpoint:
    """Returns the folder's tensors in GGUF's layout."""
    conversion.halve("gate_up_exps.weight", "gate_exps.weight", "up_exps.weight")
    tensors = in_gguf_layout(_stored(folder, conversion), folder.name, conversion)
    output, embedding = tensors.get("output.weight"), tensors.get("token_embd.weight")
    if not conversion.tied:
        if output is None:
            raise MissingTensorError(
                f"{folder.name} has no tensor 'lm_head.weight', and tie_word_embeddings is not set"
            )
    elif output and embedding and _equal(output, embedding, SAMPLE_BYTES if folder.remote else output.nbytes):
        del tensors["output.weight"]
    metadata = {f"{conversion.architecture}.{key}": value for key, value in conversion.settings.items()}
    metadata = {"general.architecture": conversion.architecture} | metadata
    return Checkpoint(Settings(metadata, conversion.config.origin), tensors | conversion.tensors)


def in_gguf_layout(stored: dict[str, Entry], origin: str, conversion: Conversion) -> dict[str, Entry]:
    """Renames and edits tensors that have transformers' names."""
    tensors = _renamed(stored, origin, conversion)
    for endings, edit in conversion.edits:
        for name in [name for name in tensors if name.endswith(endings)]:
            for new, entry in edit(name, tensors.pop(name)).items():
                _add(tensors, new, entry, origin)
    return {name: converted(name, e, F32) if len(e.shape) == 1 else e for name, e in tensors.items()}


def _add(tensors: dict[str, Entry], name: str, entry: Entry, origin: str) -> None:
    if tensors.setdefault(name, entry) is not entry:
        raise FormatError(f"{origin}: tensor {name!r:.80} appears twice")


def _stored(folder: Folder, conversion: Conversion) -> dict[str, Entry]:
    """Returns the language model's tensors by transformers' names."""

    def dtypes(name: str) -> Dtypes:
        return BYTES if name.endswith(conversion.packed) else FLOATS

    tensors: dict[str, Entry] = {}
    for file in shards(folder):
        entries = open_safetensors(folder.weights(file), dtypes)
        for stored in entries:
            start = next((start for start in conversion.moved if stored.startswith(start)), "")
            name = conversion.moved.get(start, "") + stored.removeprefix(start)
            if not UNUSED.match(name) and not name.startswith(conversion.unused):
                _add(
                    tensors,
                    re.sub(r"(language|text)_model\.", "", name, count=1),
                    entries[stored],
                    folder.name,
                )
    return tensors


def _renamed(stored: dict[str, Entry], origin: str, conversion: Conversion) -> dict[str, Entry]:
    """Returns the tensors by their GGUF names, with each layer's experts stacked."""
    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(kinds[conversion.named_as or conversion.architecture], 1)
    tensors: dict[str, Entry] = {}
    stacks: dict[str, dict[str, Entry]] = defaultdict(dict)
    for name, entry in stored.items():
        renamed, expert = _gguf_name(name, table, conversion)
        _add(stacks[renamed] if expert else tensors, expert or renamed, entry, origin)
    for name, experts in stacks.items():
        found = [experts[str(i)] for i in range(len(experts)) if str(i) in experts]
        if len(found) < len(experts) or len({(e.format, e.shape) for e in found}) > 1:
            raise FormatError(f"{origin}: the experts of {name!r:.80} differ in kind, or one is missing")
        _add(tensors, name, joined([replace(entry, shape=(1, *entry.shape)) for entry in found]), origin)
    return tensors


def _gguf_name(name: str, table: gguf.TensorNameMap, conversion: Conversion) -> tuple[str, str | None]:
    """Returns a tensor's GGUF name, and its number if it is one expert's. An unknown name stays as it is."""
    suffixes, inner, own = (".weight", ".bias"), BODY.sub("", name), conversion.names
    if inner in conversion.outer_names:
        return conversion.outer_names[inner], None
    if not (layer := LAYER.fullmatch(inner)):
        return table.get_name(name, suffixes) or table.get_name(f"model.{name}", suffixes) or name, None
    block, rest = f"blk.{layer[1]}.", layer[2]
    if rest in own:
        return block + own[rest], None
    if expert := EXPERT.fullmatch(rest):
        part = MIXTRAL_NAMES.get(expert[2], expert[2].removesuffix("_proj"))
        return f"{block}ffn_{part}_exps.{expert[3] or 'weight'}", expert[1]
    renamed = table.get_name(f"model.layers.0.{rest}", suffixes)
    return renamed.replace("blk.0.", block) if renamed else name, None


def shards(folder: Folder) -> list[str]:
    if "model.safetensors" in folder.files or INDEX not in folder.files:
        return ["model.safetensors"]
    index = folder.settings(INDEX).section("weight_map")
    return sorted({index.text(key.removeprefix(index.prefix)) for key in index.values})


def _equal(a: Entry, b: Entry, compared: int) -> bool:
    end = min(compared, a.nbytes)
    pieces = ((start, min(start + PIECE_BYTES, end)) for start in range(0, end, PIECE_BYTES))
    same_kind = (a.format, a.shape) == (b.format, b.shape)
    return same_kind and all(np.array_equal(a.read(*piece), b.read(*piece)) for piece in pieces)
