"""Reading a LoRA adapter in PEFT's layout, and rearranging it as a checkpoint's tensors were for GGUF's."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from cera_wgpu.errors import Error
from cera_wgpu.io.entry import Entry
from cera_wgpu.io.safetensors import open_safetensors
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.folder import Folder
from cera_wgpu.llm.checkpoint.lora import Lora, values
from cera_wgpu.llm.checkpoint.settings import Settings

Layout = Callable[[dict[str, Entry]], dict[str, Entry]]
"""From transformers' tensors to GGUF's. It leaves out those of networks that are not loaded."""

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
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
class Adapter:
    """Its keys are GGUF's names if it names an `architecture`, and else those that `plain_name` gives."""

    config: Settings
    loras: Mapping[str, Lora]  # by the name of the matrix
    base: Mapping[str, Entry]  # tensors that overwrite the base model's, and so also a head that is tied
    trained: Mapping[str, Entry]  # tensors of modules that were trained whole
    architecture: str = ""
    own_names: Mapping[str, str] = field(default_factory=dict)  # those in its file, where they are others

    def spelled(self, name: str) -> str:
        return f"{self.own_names.get(name, name)!r:.200}"


def plain_name(name: str) -> str:
    """Returns a tensor's name without the prefixes that depend on the class that saved it."""
    return re.sub(r"^((base_model|model|language_model|text_model|bert|roberta)\.)+", "", name)


def read_peft(folder: Folder) -> Adapter:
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
    if any(parts[part].shape != b.shape[:1] for part in parts.keys() & {"B.bias", "magnitude_vector"}):
        raise config.error(f"the vectors of {module!r:.80} must have a value for each row of its lora_B")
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


def merged_into(
    tensors: Mapping[str, Entry], adapter: Adapter, own: Callable[[str], object]
) -> dict[str, Entry]:
    """Returns a vision tower's tensors with the adapter's changes to them, which `own` knows by name."""
    result, stored = dict(tensors), {plain_name(name): name for name in tensors}
    changes: list[tuple[str, Entry | Lora]] = [*adapter.base.items(), *adapter.trained.items()]
    changes += adapter.loras.items()
    for name, change in changes:
        if not own(name):
            continue
        if name not in stored or result[stored[name]].shape != change.shape:
            raise adapter.config.error(f"the adapter does not fit the vision tower's {name!r:.200}")
        if isinstance(change, Lora) and change.bias:
            raise adapter.config.unsupported("lora_bias", "a bias in the vision tower")
        result[stored[name]] = change.merged(result[stored[name]]) if isinstance(change, Lora) else change
    return result


def in_layout(adapter: Adapter, layout: Layout, architecture: str, plain_tower: bool) -> Adapter:
    """Returns the adapter by GGUF's names, with the rows and columns in GGUF's order.

    `plain_tower` says that the model has a vision tower into which the adapter was not merged.
    """
    loras, own_names, left_out = dict[str, Lora](), dict[str, str](), []
    for name, lora in adapter.loras.items():
        if (parts := _rearranged(name, lora, layout)) is None:
            raise adapter.config.error(f"an adapter of {name!r:.200} is not supported")
        # An adapter that was trained on text alone can have the tower's modules too, still at zero.
        left_out += [name] * bool(plain_tower and not parts and values(lora.b).any())
        loras |= parts
        own_names |= dict.fromkeys(parts, name)
    whole: tuple[dict[str, Entry], ...] = {}, {}
    for given, converted in zip((adapter.base, adapter.trained), whole):
        for name, entry in given.items():
            converted |= (tensors := layout({name: entry}))
            own_names |= dict.fromkeys(tensors, name)
            left_out += [name] * (plain_tower and not tensors)
    if left_out:
        raise adapter.config.error(
            f"this adapter changes the vision tower ({left_out[0]!r:.200}), so it needs the model's "
            "safetensors and lora=PATH; for text alone, load the model with projector=False"
        )
    return Adapter(adapter.config, loras, whole[0], whole[1], architecture, own_names)


def _rearranged(name: str, lora: Lora, layout: Layout) -> dict[str, Lora] | None:
    """Converts a column of the rows' numbers, and a row of the columns', to see where each goes.

    Returns None if the conversion does more than to move or split them, as when it stacks experts.
    """
    rows, columns = (np.arange(size) for size in lora.shape)
    try:
        by_row, by_column = (layout({name: entries.from_values(v)}) for v in (rows[:, None], columns[None]))
    except (Error, ValueError):
        return None
    if any(entry.shape[1:] != (1,) for entry in by_row.values()):
        return None
    orders = {new: values(entry).ravel().astype(np.intp) for new, entry in by_row.items()}
    if orders and not np.array_equal(np.sort(np.concatenate([*orders.values()])), rows):
        return None
    for entry in by_column.values():
        if entry.shape == (1, len(columns)):
            lora = replace(lora, a=entries.columns(lora.a, values(entry).ravel().astype(np.intp)))
    return {new: lora.rows(order) for new, order in orders.items()}
