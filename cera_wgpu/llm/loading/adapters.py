"""Fitting LoRA adapters to a checkpoint, from PEFT's layout or from llama.cpp's GGUF.

Adapters stay beside the weights, and the Linear blocks apply them. They are merged into float weights only
to save a model, and where no kernel applies them: for DoRA, in an encoder and in a vision tower.
"""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path, PurePath
from typing import TypeAlias

import numpy as np

from cera_wgpu.errors import FormatError
from cera_wgpu.io.entry import Entry
from cera_wgpu.io.gguf import open_gguf
from cera_wgpu.io.stored import StoredFile
from cera_wgpu.llm.architectures import ENCODER
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.folder import Folder
from cera_wgpu.llm.checkpoint.lora import ALWAYS, Lora, values
from cera_wgpu.llm.checkpoint.pooling import CLASSIFIER, pooling_of
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.loading.peft import Adapter, Layout, in_layout, read_peft

Source: TypeAlias = str | os.PathLike[str]
Sources: TypeAlias = Source | Mapping[str, Source] | None

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
ROWS_AT_ONCE = 4096


def named_sources(lora: object) -> dict[str, Source]:
    """Checks `load`'s argument, and returns its sources by name."""
    if lora is None:
        return {}
    if isinstance(lora, str | os.PathLike):
        return {ALWAYS: lora}
    if not isinstance(lora, Mapping) or not all(
        isinstance(name, str) and name and isinstance(path, str | os.PathLike) for name, path in lora.items()
    ):
        raise FormatError(f"lora is a path, or a dict of names and paths, got {lora!r:.200}")
    return dict(lora)


def read_adapter(place: Path | StoredFile | Folder, paths: set[PurePath]) -> Adapter:
    """Reads an adapter's headers, and adds its files to `paths`."""
    if isinstance(place, Folder):
        adapter = read_peft(place)
        paths.update(place.used)
        return adapter
    metadata, tensors = open_gguf(place)
    config = Settings(metadata, tensors.paths[0])
    paths.update(tensors.paths)
    if config.get("general.type") != "adapter":
        raise config.error("this is no adapter; llama.cpp's convert_lora_to_gguf.py writes those")
    config.expect("adapter.type", "lora", "an adapter other than LoRA")
    config.expect("adapter.alora.invocation_tokens", [], "an adapter that starts at certain tokens")
    alpha, loras, whole = config.get("adapter.lora.alpha") or 0, {}, {}
    if type(alpha) not in (int, float) or not abs(alpha) < 1e30:
        raise config.error(f"adapter.lora.alpha must be a number, got {alpha!r:.80}")
    for name in tensors:
        if not re.search(r"\.lora_[ab]$", name):
            whole[name] = tensors[name]
        elif (name := name[: -len(".lora_a")]) not in loras:
            a, b = (_in_floats(tensors[f"{name}.lora_{part}"]) for part in "ab")
            if name == EMBEDDING and len(b.shape) == 2:  # whose lora_a has a row for each token
                a, b = entries.transposed(b), a
            if len(a.shape) != 2 or b.shape[1:] != a.shape[:1] or not a.nbytes * b.nbytes:
                raise config.error(
                    f"only an adapter of matrices is supported, and that of {name!r:.80} has the shapes "
                    f"{a.shape} and {b.shape}"
                )
            loras[name] = Lora(a, b, alpha / a.shape[0] if alpha else 1.0)
    return Adapter(config, loras, {}, whole, config.text("general.architecture").replace("gptoss", "gpt-oss"))


def _in_floats(entry: Entry) -> Entry:
    if entry.format in entries.FLOATS:
        return entry
    return entries.from_rows(entry.shape, lambda first, last: values(entry, first, last))


def with_adapters(
    checkpoint: Checkpoint, adapters: Mapping[str, Adapter], layout: Callable[[], Layout], plain_tower: bool
) -> Checkpoint:
    """`layout` gives the conversion of transformers' tensors for this checkpoint.

    `plain_tower` says that it has a vision tower into which no adapter was merged.
    """
    if ALWAYS not in adapters and pooling_of(checkpoint):
        raise FormatError("an embedding model or a reranker takes one adapter for everything: lora=PATH")
    fitted = {}
    for name, adapter in adapters.items():
        if not (adapter.loras or adapter.trained):
            raise adapter.config.error("this adapter has no tensors")
        if not adapter.architecture:
            adapter = in_layout(adapter, layout(), checkpoint.architecture, plain_tower)
        elif adapter.architecture != checkpoint.architecture:
            raise adapter.config.error(
                f"this adapter is for a {adapter.architecture!r:.80} model, and the model is "
                f"{checkpoint.architecture!r}"
            )
        _check_names(adapter, checkpoint)
        if name == ALWAYS:
            checkpoint = _with_whole_tensors(checkpoint, adapter)
        _check_shapes(adapter, checkpoint)
        if name != ALWAYS:
            _check_choosable(adapter, checkpoint)
        fitted[name] = adapter.loras
    checkpoint = replace(checkpoint, adapters=fitted)
    if checkpoint.architecture == ENCODER:
        return merged(checkpoint, "an encoder's adapter")
    is_dora = any(lora.magnitudes for lora in fitted.get(ALWAYS, {}).values())
    return merged(checkpoint, "an adapter with use_dora") if is_dora else checkpoint


def _tensor(checkpoint: Checkpoint, name: str) -> Entry | None:
    """A tied head is the embedding. A decoder that reranks has kept only two rows of its head."""
    is_tied = name == HEAD and HEAD not in checkpoint.tensors
    if is_tied and (f"{CLASSIFIER}.weight" in checkpoint.tensors or checkpoint.architecture == ENCODER):
        return None
    return checkpoint.tensors.get(EMBEDDING if is_tied else name)


def _check_names(adapter: Adapter, checkpoint: Checkpoint) -> None:
    for name in *adapter.loras, *adapter.base, *adapter.trained:
        if not _tensor(checkpoint, name):
            raise adapter.config.error(
                f"the adapter changes {adapter.spelled(name)}, which the model does not have"
            )
    changed = {EMBEDDING, HEAD} & {*adapter.loras, *adapter.trained}
    if HEAD not in checkpoint.tensors and len(changed) == 1:
        adapter.config.expect("ensure_weight_tying", False, "one adapter for the embedding and the head")


def _check_shapes(adapter: Adapter, checkpoint: Checkpoint) -> None:
    for name, lora in adapter.loras.items():
        if (entry := _tensor(checkpoint, name)) and entry.shape != lora.shape:
            raise _misfit(adapter, name, lora.shape, entry)


def _misfit(adapter: Adapter, name: str, shape: tuple[int, ...], entry: Entry) -> FormatError:
    base = adapter.config.get("base_model_name_or_path")
    return adapter.config.error(
        f"the adapter does not fit {adapter.spelled(name)}: it is for shape {shape}, and the model has "
        f"{entry.shape}" + f"; it was made for {base!r:.200}" * bool(base)
    )


def _with_whole_tensors(checkpoint: Checkpoint, adapter: Adapter) -> Checkpoint:
    """Puts in the tensors that the adapter has whole, and adds its biases. Its vocabulary can be larger."""
    for name, entry in (*adapter.base.items(), *adapter.trained.items()):
        first = int(name in (EMBEDDING, HEAD))
        if (own := _tensor(checkpoint, name)) and own.shape[first:] != entry.shape[first:]:
            raise _misfit(adapter, name, entry.shape, own)
    tensors = {**checkpoint.tensors, **adapter.base}
    if EMBEDDING in adapter.trained and _tensor(checkpoint, HEAD):  # a tied head stays as it was
        tensors.setdefault(HEAD, tensors[EMBEDDING])
    tensors |= adapter.trained
    for name, lora in adapter.loras.items():
        if lora.bias:
            bias = name.removesuffix("weight") + "bias"
            if bias not in tensors or tensors[bias].shape != lora.bias.shape:
                raise adapter.config.unsupported("lora_bias", "a bias for a layer that has none")
            tensors[bias] = entries.from_values(values(tensors[bias]) + lora.scale * values(lora.bias))
    return replace(checkpoint, tensors=tensors)


def _check_choosable(adapter: Adapter, checkpoint: Checkpoint) -> None:
    """Adapters that share a model differ only in their low-rank pairs. Files often repeat its embedding."""
    changes = [f"has {key}" for key in ("use_dora", "lora_bias") if adapter.config.get(key)]
    for name, entry in (*adapter.trained.items(), *adapter.base.items()):
        own = _tensor(checkpoint, name)
        if not changes and own and not _is_copy(entry, own, loosely=name in adapter.base):
            changes.append(f"replaces {adapter.spelled(name)}")
    if changes:
        raise adapter.config.error(
            f"this adapter {changes[0]}, so it cannot be chosen by name; load it for everything, as lora=PATH"
        )


def _is_copy(entry: Entry, own: Entry, loosely: bool) -> bool:
    """Loosely, it can differ as much as the rounding of the model's format explains."""
    tolerance = 0 if not loosely else 0.5 if own.format.quantized else 0.01
    if entry.shape != own.shape:
        return False
    for first in range(0, own.shape[0], ROWS_AT_ONCE):
        last = min(first + ROWS_AT_ONCE, own.shape[0])
        theirs, ours = (values(each, first, last) for each in (entry, own))
        if not (
            np.linalg.norm(theirs - ours, axis=-1) <= tolerance * (np.linalg.norm(ours, axis=-1) + 1e-4)
        ).all():
            return False
    return True


def merged(checkpoint: Checkpoint, what: str) -> Checkpoint:
    """Returns the checkpoint with its one adapter added to the weights. `what` needs that, for errors."""
    tensors, loras = dict(checkpoint.tensors), checkpoint.adapters[ALWAYS]
    if loras.keys() & {EMBEDDING, HEAD} and _tensor(checkpoint, HEAD):
        tensors.setdefault(HEAD, tensors[EMBEDDING])
    for name, lora in loras.items():
        if tensors[name].format.quantized:
            raise FormatError(
                f"{what} must be merged into the weights, which takes floats, and {name!r:.80} is "
                f"{tensors[name].format}; load the model's safetensors, with quantize= if you like"
            )
        tensors[name] = lora.merged(tensors[name])
    return replace(checkpoint, tensors=tensors, adapters={})
