"""Writing a model as a GGUF file that llama.cpp also runs."""

import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf

from cera_wgpu.errors import FormatError, MissingTensorError
from cera_wgpu.formats.layout import Bytes
from cera_wgpu.formats.table import F32
from cera_wgpu.io.entry import Entry
from cera_wgpu.io.gguf_writer import save_gguf, target_path
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.folder import Folder
from cera_wgpu.llm.checkpoint.llama_cpp import for_llama_cpp
from cera_wgpu.llm.checkpoint.lora import ALWAYS
from cera_wgpu.llm.checkpoint.pooling import pooling_of
from cera_wgpu.llm.checkpoint.quantizing import KEPT, converted, quantized
from cera_wgpu.llm.checkpoint.weights import byte_progress
from cera_wgpu.llm.loading.adapters import merged
from cera_wgpu.llm.loading.files import ModelFiles
from cera_wgpu.llm.loading.projectors import mmproj_name
from cera_wgpu.llm.text.tokenizers.to_gguf import gguf_vocabulary
from cera_wgpu.runtime.progress import Bar

# Sizes that llama.cpp reads from keys, and this library from the columns of a tensor.
WIDTHS = {
    "feed_forward_length": ("ffn_down", "ffn_down_exps", "ffn_down_shexp"),
    "expert_feed_forward_length": ("ffn_down_exps",),
    "expert_shared_feed_forward_length": ("ffn_down_shexp",),
}
FILE_TYPES = {"f32": "ALL_F32", "q4_k": "MOSTLY_Q4_K_S", "q5_k": "MOSTLY_Q5_K_S", "mxfp4": "MOSTLY_MXFP4_MOE"}


def save_model(files: ModelFiles, path: str | os.PathLike[str]) -> Path | None:
    """Returns the mmproj file that it wrote beside the model, if that has a vision tower."""
    _refuse_source(files, path)
    projector, second = files.checkpoint.projector, target_path(path).with_name(mmproj_name(path))
    if projector:
        _refuse_source(files, second)
    checkpoint = for_llama_cpp(_with_adapter(files))
    metadata, tensors = dict(checkpoint.metadata.values), dict(checkpoint.tensors)
    if isinstance(files.place, Folder):
        metadata = _completed(replace(files, checkpoint=checkpoint), files.place)
        # llama.cpp's kernels for these take only f32.
        tensors |= {name: converted(name, e, F32) for name, e in tensors.items() if KEPT.search(name)}
    if files.quantize:
        metadata.pop("general.file_type", None)
        kind = FILE_TYPES.get(files.quantize, f"MOSTLY_{files.quantize.upper()}")
        if kind in gguf.LlamaFileType.__members__:
            metadata["general.file_type"] = int(gguf.LlamaFileType[kind])
        metadata["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    if checkpoint.architecture.startswith("qwen3vl") and projector:
        taps = projector.metadata.list_of("clip.vision.is_deepstack_layers", bool, default=[])
        metadata[f"{checkpoint.architecture}.n_deepstack_layers"] = sum(taps)
    _write(path, tensors, metadata)
    if projector:
        _write(second, projector.tensors, projector.metadata.values)
        return second
    if blind := files.checkpoint.blind:
        logging.getLogger("cera_wgpu").warning("%s is saved without a vision tower: %s", path, blind)
    return None


def _write(path: str | os.PathLike[str], tensors: Mapping[str, Entry], metadata: Mapping[str, Any]) -> None:
    with byte_progress("saving", tensors.values()) as bar:
        save_gguf(path, {name: _counted(entry, bar) for name, entry in tensors.items()}, metadata)


def _with_adapter(files: ModelFiles) -> Checkpoint:
    """GGUF has no place for an adapter beside the weights, so it is merged before they are quantized."""
    if not (names := list(files.checkpoint.adapters)):
        return files.checkpoint
    if names != [ALWAYS]:
        raise FormatError(
            f"a saved model cannot have adapters to choose from, and this one has {', '.join(names)}; "
            "load it with lora=PATH to save it with that one, or without lora to save the base model"
        )
    checkpoint = merged(files.unquantized, "to be saved, an adapter")
    return quantized(checkpoint, files.quantize) if files.quantize else checkpoint


def _refuse_source(files: ModelFiles, path: str | os.PathLike[str]) -> None:
    """Refuses a path that is one of the model's own files, under any name or link."""
    target = target_path(path)
    for source in files.paths:
        with suppress(OSError):  # either is missing, so they are not one file
            if target.samefile(source):
                raise FormatError(f"cannot write {path}: that would overwrite the model's source, {source}")


def _completed(files: ModelFiles, folder: Folder) -> dict[str, Any]:
    """Returns the metadata, with what a folder keeps in other files or in the shapes of its tensors."""
    checkpoint = files.checkpoint
    tensors, architecture = checkpoint.tensors, checkpoint.architecture
    if "token_embd.weight" not in tensors:
        raise MissingTensorError(f"{folder.name} has no token embedding")
    size = sum(tensors["token_embd.weight"].shape[:1])
    layers = checkpoint.metadata.size(f"{architecture}.block_count")
    sizes = {key: _width(tensors, kinds, layers) for key, kinds in WIDTHS.items()} | {"vocab_size": size}
    metadata: dict[str, Any] = {"general.architecture": architecture, "general.name": Path(folder.name).name}
    metadata |= {f"{architecture}.{key}": value for key, value in sizes.items() if value}
    metadata |= checkpoint.metadata.values
    if checkpoint.metadata.get("tokenizer.ggml.model") is None:
        metadata |= gguf_vocabulary(folder, files.tokenizer, size, files.ends)
        if files.tokenizer and files.tokenizer.appended and pooling_of(checkpoint):
            if files.tokenizer.appended[1:]:
                raise FormatError(f"{folder.name} cannot be saved: GGUF ends a text with one token at most")
            ends = {"add_eos_token": True, "eos_token_id": files.tokenizer.appended[0]}
            metadata |= {f"tokenizer.ggml.{key}": value for key, value in ends.items()}
    elif tokens := checkpoint.metadata.get("tokenizer.ggml.tokens"):  # llama.cpp needs one for each row
        padding = [f"[PAD{id}]" for id in range(len(tokens), size)]
        unused = [gguf.TokenType.UNUSED.value] * len(padding)
        metadata["tokenizer.ggml.tokens"] = (tokens + padding)[:size]
        metadata["tokenizer.ggml.token_type"] = (metadata["tokenizer.ggml.token_type"] + unused)[:size]
        if scores := metadata.get("tokenizer.ggml.scores"):
            metadata["tokenizer.ggml.scores"] = (scores + [0.0] * len(padding))[:size]
    return metadata


def _width(tensors: Mapping[str, Entry], kinds: tuple[str, ...], layers: int) -> int | list[int]:
    """Returns the columns of the first of the kinds that the model has, or a list if its layers differ."""
    for kind in kinds:
        found = (re.fullmatch(rf"blk\.(\d+)\.{kind}\.weight", name) for name in tensors)
        widths = {int(match[1]): sum(tensors[match[0]].shape[-1:]) for match in found if match}
        if len(set(widths.values())) == 1:
            return max(widths.values())
        if widths:
            return [widths.get(layer, 0) for layer in range(min(layers, len(tensors)))]
    return 0


def _counted(entry: Entry, bar: Bar) -> Entry:
    def read(start: int, stop: int) -> Bytes:
        bar.update(stop - start)
        return entry.read(start, stop)

    return replace(entry, read=read)
