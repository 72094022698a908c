"""Finds a model's vision tower: among its safetensors, in its own GGUF file, or in an mmproj file."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path, PurePath

from cera_wgpu.errors import FormatError
from cera_wgpu.io.entry import Entries, Entry
from cera_wgpu.io.gguf import open_gguf
from cera_wgpu.io.safetensors import open_safetensors
from cera_wgpu.io.stored import StoredFile
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.folder import Folder
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import NOWHERE, Weights
from cera_wgpu.llm.loading.from_safetensors import shards
from cera_wgpu.llm.loading.peft import Adapter, merged_into
from cera_wgpu.llm.vision import MODEL_TYPES, TOWERS, built_tower, ollama, tower_tensors, tower_type
from cera_wgpu.llm.vision.conversion import TOWER, TowerConversion
from cera_wgpu.runtime.device import Device

FORMAT = re.compile(r"(?<![a-z0-9])(ud[-_])?(b?f|fp|[it]?q|mxfp)\d\w*")
FORMATS = ("f16", "fp16", "bf16", "q8_0", "f32")  # of mmproj files, the best first
PLAIN_WORDS = {"mmproj", "model", "gguf"}


def with_tower(
    checkpoint: Checkpoint, find: Callable[[], Checkpoint | None], asked: bool = False
) -> Checkpoint:
    """Unless it was asked for, a tower that cannot be used is left out, and `blind` says why."""
    try:
        projector = find()
    except FormatError as error:
        if asked:
            raise
        return replace(checkpoint, projector=None, blind=str(error))
    return replace(checkpoint, projector=projector)


def checked_tower(model: Checkpoint, device: Device) -> Checkpoint | None:
    """Builds the tower without weights, which raises for a missing tensor or a wrong shape."""
    if model.projector:
        weights = Weights(tower_tensors(model.projector), device, "exact", NOWHERE)
        built_tower(model.projector, weights, _width(model))
        weights.close()
    return model.projector


def in_folder(folder: Folder, model: Checkpoint, adapter: Adapter | None = None) -> Checkpoint | None:
    config = folder.settings("config.json")
    if not config.get("vision_config"):
        return None
    convert = MODEL_TYPES[config.choice("model_type", MODEL_TYPES, "vision tower")]
    tensors: dict[str, Entry] = {}
    for file in shards(folder):
        entries = open_safetensors(folder.weights(file))
        tensors |= {name: entries[name] for name in entries if TOWER.match(name)}
    if not tensors:
        raise FormatError(f"{folder.name} has none of its vision tower's weights")
    if adapter:
        tensors = merged_into(tensors, adapter, TOWER.match)
    convert(conversion := TowerConversion(folder, tensors))
    return _fitting(conversion.checkpoint(_width(model)), model)


def in_own_file(metadata: Settings, entries: Entries, model: Checkpoint) -> Checkpoint | None:
    if not any(name.startswith(("v.", "model.vision_tower.")) for name in entries):
        return None
    tensors = {name: entries[name] for name in entries if name.startswith(("v.", "mm."))}
    if clip := {key: value for key, value in metadata.values.items() if key.startswith("clip.")}:
        kind = {"general.architecture": "clip", "general.type": "mmproj"}
        return _fitting(Checkpoint(Settings(kind | clip, metadata.origin), tensors), model)
    return _fitting(ollama.projector(metadata.under(model.architecture), tensors), model)


def in_file(file: Path | StoredFile, model: Checkpoint, paths: set[PurePath]) -> Checkpoint:
    """Adds the file to `paths`."""
    values, entries = open_gguf(file)
    paths.update(entries.paths)
    metadata = Settings(values, entries.paths[0])
    if metadata.get("general.architecture") != "clip":
        raise metadata.error("this is no mmproj file, which holds a vision tower")
    return _fitting(Checkpoint(metadata, entries), model)


def beside(
    name: PurePath, repository: Folder | None, model: Checkpoint, paths: set[PurePath]
) -> Checkpoint | None:
    """Returns the first mmproj file that fits a model, from its repository or else from its folder."""
    tokens = model.metadata.list_of("tokenizer.ggml.tokens", str, default=[])
    if not any(model.architecture in t.architectures and t.mark in tokens for t in TOWERS.values()):
        return None
    if repository:  # where each file that is tried is a download
        file = next(candidates(repository.files, name.name), None)
        return in_file(repository.weights(file), model, paths) if file else None
    failures, folder = [], Path(name).parent
    for file in candidates((path.name for path in folder.glob("[!.]*")), name.name):
        try:
            return in_file(folder / file, model, paths)
        except FormatError as error:
            failures.append(error)
    if failures:
        raise failures[0]
    return None


def candidates(names: Iterable[str], name: str) -> Iterator[str]:
    """Yields the mmproj files that can belong to a model's file, the likeliest first.

    One whose name has a word that the model's lacks is another model's, unless there is no other model.
    """
    files = [file for file in names if file.lower().endswith(".gguf")]
    projectors = [file for file in files if "mmproj" in PurePath(file).name.lower()]
    words = _words(name)
    alone = all(_words(file) == words for file in files if file not in projectors)

    def rank(file: str) -> tuple[bool, float, int, str]:
        formats = [found[0] for found in FORMAT.finditer(file.lower())]
        best = min((FORMATS.index(format) for format in formats if format in FORMATS), default=len(FORMATS))
        twin = PurePath(file).name == mmproj_name(name)
        return not twin, -SequenceMatcher(None, _words(file), words).ratio(), best, file

    for file in sorted(projectors, key=rank):
        if alone or set(_words(file)) <= set(words):
            yield file


def mmproj_name(model: str | os.PathLike[str]) -> str:
    """Returns the name under which a model's tower is saved beside it."""
    return f"mmproj-{PurePath(model).name.removesuffix('.gguf')}.gguf"


def _words(file: str) -> list[str]:
    name = FORMAT.sub("", re.sub(r"-\d{5}-of-\d{5}", "", PurePath(file).name.lower()))
    return [word for word in re.findall(r"[^\W_]+", name) if word not in PLAIN_WORDS]


def _width(model: Checkpoint) -> int:
    return model.metadata.size(f"{model.architecture}.embedding_length")


def _fitting(projector: Checkpoint, model: Checkpoint) -> Checkpoint:
    metadata, served = projector.metadata, tower_type(projector).architectures
    if model.architecture not in served:
        raise metadata.error(f"this vision tower is for {' or '.join(served)}, not {model.architecture}")
    if (width := metadata.size("clip.vision.projection_dim", _width(model))) != _width(model):
        raise metadata.error(f"this vision tower is for a model of width {width}, not {_width(model)}")
    return projector
