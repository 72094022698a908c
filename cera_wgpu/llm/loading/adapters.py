"""LoRA adapters in PEFT's layout: reading one, and adding it to a checkpoint's float weights."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError
from cera_wgpu.io.entry import Entry
from cera_wgpu.io.safetensors import open_safetensors
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.folder import Folder
from cera_wgpu.llm.checkpoint.settings import Settings

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
PART = re.compile(r"(.+)\.lora_(A|B|B\.bias|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
UNSUPPORTED = {
    "alora_invocation_tokens": "an adapter that starts at certain tokens",
    "layer_replication": "an adapter that repeats layers",
    "target_parameters": "an adapter of stacked experts",
    "trainable_token_indices": "an adapter of single tokens",
    **dict.fromkeys(
        ("use_qalora", "use_bdlora", "arrow_config", "kasa_config", "monteclora_config"), "this kind of LoRA"
    ),
}
# The others, such as PiSSA, also change the base model's weights, and the adapter's files lack that change.
PLAIN_INITIALIZATIONS = (None, True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Lora:
    """The change to one matrix W, which becomes W + scale * b @ a."""

    a: Entry  # (rank, columns)
    b: Entry  # (rows, rank)
    scale: float
    bias: Entry | None  # is added to the layer's bias, times the scale
    magnitudes: Entry | None  # DoRA's: the length of each row of the result


@dataclass(frozen=True)
class Adapter:
    """Its keys are those that `plain_name` gives."""

    config: Settings
    loras: Mapping[str, Lora]  # by the name of the matrix
    base: Mapping[str, Entry]  # tensors that overwrite the base model's, and so also a head that is tied
    trained: Mapping[str, Entry]  # tensors of modules that were trained whole


def plain_name(name: str) -> str:
    """Returns a tensor's name without the prefixes that depend on the class that saved it."""
    return re.sub(r"^((base_model|model|language_model|text_model|bert|roberta)\.)+", "", name)


def read_adapter(folder: Folder, unused: Callable[[str], object]) -> Adapter | None:
    """Returns the folder's adapter, if it has one. `unused` names the networks that are not loaded."""
    if not folder.files & {CONFIG, WEIGHTS}:
        return None
    folder.path(CONFIG)
    config = folder.settings(CONFIG)
    config.expect("peft_type", "LORA", "an adapter other than LoRA")
    for key, feature in UNSUPPORTED.items():
        if config.get(key):
            raise config.unsupported(key, feature)
    if config.get("init_lora_weights") not in PLAIN_INITIALIZATIONS:
        raise config.unsupported("init_lora_weights", "an adapter for changed base weights")

    modules: dict[str, dict[str, Entry]] = defaultdict(dict)
    base, trained = {}, {}
    for name, entry in open_safetensors(folder.weights(WEIGHTS)).items():
        if unused(plain_name(name)):
            continue
        if part := PART.fullmatch(name):
            modules[part[1].removeprefix("base_model.model.")][part[2]] = entry
        elif ".base_layer." in name:
            base[plain_name(name.replace(".base_layer.", "."))] = entry
        else:
            trained[plain_name(name)] = entry
    loras = {f"{plain_name(name)}.weight": _lora(config, name, parts) for name, parts in modules.items()}
    return Adapter(config, loras, base, trained)


def _lora(config: Settings, module: str, parts: Mapping[str, Entry]) -> Lora:
    rank = _for_module(config, "rank_pattern", module, "r").size("r", 8)
    alpha = _for_module(config, "alpha_pattern", module, "lora_alpha").get("lora_alpha")
    if type(alpha := 8 if alpha is None else alpha) not in (int, float) or not abs(alpha) < 1e30:
        raise config.error(f"the lora_alpha of {module!r:.80} must be a number, got {alpha!r:.80}")
    if any(len(entry.shape) > 2 or not entry.nbytes for entry in parts.values()):
        raise config.error(f"only an adapter of matrices is supported, and {module!r:.80} is none")
    a, b = parts.get("A"), parts.get("B")
    if parts.keys() == {"embedding_A", "embedding_B"} and {len(e.shape) for e in parts.values()} == {2}:
        a, b = entries.transposed(parts["embedding_B"]), entries.transposed(parts["embedding_A"])
    if not a or not b or a.shape[:-1] != (rank,) or b.shape[1:] != (rank,):
        shapes = {f"lora_{part}": entry.shape for part, entry in parts.items()}
        raise config.error(f"{module!r:.80} needs a lora_A and a lora_B of rank {rank}, and has {shapes}")
    if config.flag("use_dora", False) != ("magnitude_vector" in parts):
        raise config.error(f"use_dora does not match the tensors of {module!r:.80}")
    scale = alpha / (rank**0.5 if config.flag("use_rslora", False) else rank)
    return Lora(a, b, scale, parts.get("B.bias"), parts.get("magnitude_vector"))


def _for_module(config: Settings, patterns: str, module: str, key: str) -> Settings:
    """Returns the settings, with `key` taken from the first pattern that matches the end of the name."""
    config.section(patterns)  # checks its type
    for pattern, value in (config.get(patterns) or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return replace(config, values={key: value})
        except re.error as error:
            raise config.error(f"{patterns} has the invalid pattern {pattern!r:.80}: {error}") from None
    return config


def merged(tensors: Mapping[str, Entry], adapter: Adapter, tied: bool = False) -> dict[str, Entry]:
    """Returns a checkpoint's tensors with the adapter added, which happens in f32 as they are read.

    With `tied`, the head shares the embedding's matrix. It gets its own if the adapter changes either.
    """
    stored = {plain_name(name): name for name in tensors}
    result = {plain_name(name): entry for name, entry in tensors.items()} | dict(adapter.base)
    changed = {EMBEDDING, HEAD} & {*adapter.loras, *adapter.trained}
    if tied and EMBEDDING in result and (changed or EMBEDDING in adapter.base):
        if len(changed) == 1 and adapter.config.flag("ensure_weight_tying", False):
            raise adapter.config.unsupported(
                "ensure_weight_tying", "one adapter for the embedding and the head"
            )
        result[HEAD] = adapter.base.get(HEAD, result[EMBEDDING])
        stored.setdefault(HEAD, HEAD)
    if missing := {*adapter.loras, *adapter.base, *adapter.trained} - stored.keys():
        raise adapter.config.error(
            f"the adapter changes {min(missing)!r:.200}, which the model does not have"
        )
    result |= adapter.trained
    for name, lora in adapter.loras.items():
        shape = lora.b.shape[0], lora.a.shape[1]
        if result[name].shape != shape or any(
            e and e.shape != shape[:1] for e in (lora.bias, lora.magnitudes)
        ):
            raise FormatError(
                f"{adapter.config.origin}: the adapter does not fit {name!r:.80}: "
                f"it is for shape {shape}, and the model has {result[name].shape}"
            )
        result[name] = _merged_matrix(result[name], lora)
        if lora.bias:
            bias = name.removesuffix("weight") + "bias"
            if bias not in result or result[bias].shape != shape[:1]:
                raise adapter.config.unsupported("lora_bias", "a bias for a layer that has none")
            result[bias] = entries.from_values(_values(result[bias]) + lora.scale * _values(lora.bias))
    return {stored[name]: entry for name, entry in result.items()}


def _merged_matrix(matrix: Entry, lora: Lora) -> Entry:
    def rows(first: int, last: int) -> NDArray[Any]:
        values = _rows(matrix, first, last) + (lora.scale * _rows(lora.b, first, last)) @ _values(lora.a)
        if lora.magnitudes:
            values *= (_rows(lora.magnitudes, first, last) / np.linalg.norm(values, axis=1))[:, None]
        return np.asarray(values)

    return entries.from_rows(matrix.shape, rows)


def _rows(entry: Entry, first: int, last: int) -> NDArray[np.float32]:
    size = prod(entry.shape[1:])
    return entries.floats(entry, first * size, last * size).reshape(-1, *entry.shape[1:])


def _values(entry: Entry) -> NDArray[np.float32]:
    return _rows(entry, 0, entry.shape[0])
