"""What a model's source holds, read without a device."""

import os
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PurePath
from typing import Literal, TypeAlias

from cera_wgpu.errors import FormatError
from cera_wgpu.io.gguf import open_gguf
from cera_wgpu.io.stored import StoredFile
from cera_wgpu.llm.architectures import ENCODER, ENCODER_TYPES
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.folder import Folder
from cera_wgpu.llm.checkpoint.lora import ALWAYS
from cera_wgpu.llm.checkpoint.quantizing import quantized
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.loading import projectors
from cera_wgpu.llm.loading.adapters import Sources, named_sources, read_adapter, with_adapters
from cera_wgpu.llm.loading.from_gguf import gguf_checkpoint
from cera_wgpu.llm.loading.from_safetensors import safetensors_config
from cera_wgpu.llm.loading.from_sentence_transformers import bert_checkpoint
from cera_wgpu.llm.loading.layouts import layout_of
from cera_wgpu.llm.loading.peft import CONFIG, WEIGHTS
from cera_wgpu.llm.loading.search_decoders import decoder_checkpoint
from cera_wgpu.llm.loading.sources import Download, locate_adapter, located
from cera_wgpu.llm.text.tokenizers.from_gguf import gguf_tokenizer
from cera_wgpu.llm.text.tokenizers.from_json import configured_ends, json_tokenizer
from cera_wgpu.llm.text.tokenizers.tokenizer import Tokenizer

Projector: TypeAlias = str | os.PathLike[str] | Literal[False] | None


@dataclass(frozen=True)
class ModelFiles:
    """The result of reading a model's headers. No weight has been read yet."""

    place: Path | StoredFile | Folder
    checkpoint: Checkpoint  # whose weights are quantized as they are read
    quantize: str | None
    tokenizer: Tokenizer | None  # an encoder's is in the checkpoint's metadata
    ends: frozenset[int]  # the tokens that end a generation
    paths: frozenset[PurePath]  # the files that it comes from
    unquantized: Checkpoint  # which saving merges an adapter into


def model_files(
    source: str | os.PathLike[str],
    quantize: str | None = None,
    *,
    download: Download | None = None,
    remote: bool = False,
    projector: Projector = None,
    lora: Sources = None,
    guesses: bool = False,
) -> ModelFiles:
    """`download` and `remote` are those of `locate`, and `projector` and `lora` those of `load`.

    With `guesses`, the model must have a layer for multi-token prediction, which is then kept.
    """
    if not isinstance(projector, str | os.PathLike | None) and projector is not False:
        raise FormatError(f"projector is the path of an mmproj file, None or False, got {projector!r:.80}")
    tokenizer, config, ends, paths = None, None, frozenset[int](), set[PurePath]()
    adapters = {
        name: read_adapter(locate_adapter(path, download, remote), paths)
        for name, path in named_sources(lora).items()
    }
    place, repository = located(source, download, remote)
    if lora is None and isinstance(place, Folder) and place.files & {CONFIG, WEIGHTS}:
        adapters = {ALWAYS: read_adapter(place, paths)}
    if not isinstance(place, Folder):
        values, entries = open_gguf(place)
        checkpoint = gguf_checkpoint(
            Settings(values, entries.paths[0] if isinstance(place, StoredFile) else place), entries
        )
        if checkpoint.architecture != ENCODER:
            tokenizer = gguf_tokenizer(checkpoint.metadata)
    elif place.settings("config.json").get("model_type") in ENCODER_TYPES:
        checkpoint = bert_checkpoint(place)
    else:  # the weights come last, so that a refusal does not wait for their download
        config = safetensors_config(place)
        if guesses:
            config.keep_guessing_layer()
        tokenizer, ends = json_tokenizer(place), configured_ends(place)
        checkpoint = decoder_checkpoint(place, config, tokenizer)
    if guesses and not any(".nextn.eh_proj." in name for name in checkpoint.tensors):
        raise FormatError(
            "draft='mtp' needs a model with a layer for multi-token prediction, and this one has none, or "
            "its file was made without it; use 'ngram' or a smaller model"
        )

    def tower() -> Checkpoint | None:
        if projector is False:
            raise FormatError("it was loaded with projector=False")
        if projector is not None:
            file = Path(projector).expanduser()
            is_listed = repository and str(projector) in repository.files and not file.exists()
            return projectors.in_file(
                repository.weights(str(projector)) if repository and is_listed else file, checkpoint, paths
            )
        if isinstance(place, Folder):
            return projectors.in_folder(place, checkpoint, adapters.get(ALWAYS))
        own = projectors.in_own_file(Settings(values, checkpoint.metadata.origin), entries, checkpoint)
        return own or projectors.beside(entries.paths[0], repository, checkpoint, paths)

    checkpoint = projectors.with_tower(checkpoint, tower, asked=projector not in (None, False))
    if adapters:
        has_it = isinstance(place, Folder) and projector is None and ALWAYS in adapters
        layout = cache(partial(layout_of, checkpoint, config))
        checkpoint = with_adapters(checkpoint, adapters, layout, bool(checkpoint.projector) and not has_it)
    paths.update(place.used if isinstance(place, Folder) else entries.paths)
    ends |= tokenizer.ends if tokenizer else frozenset()
    loaded = checkpoint if quantize is None else quantized(checkpoint, quantize)
    return ModelFiles(place, loaded, quantize, tokenizer, ends, frozenset(paths), checkpoint)
