"""How a checkpoint in transformers' layout becomes one in GGUF's, as llama.cpp's converter would write it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from math import log, sqrt
from typing import Any

import numpy as np

from cera_wgpu.errors import FormatError
from cera_wgpu.io.entry import Entry
from cera_wgpu.kernels.cache import LARGEST_HEAD
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.config import GUESSING_LAYERS, optional_number, optional_size
from cera_wgpu.llm.checkpoint.refusals import noting, refuse_unknown_parameters
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.yarn import usual_magnitude
from cera_wgpu.model_ops.rope import llama3_divisors

ORIGINAL = "original_max_position_embeddings"
MSCALES = "mscale", "mscale_all_dim"
Edit = Callable[[str, Entry], dict[str, Entry]]
"""Takes a tensor with its GGUF name, and returns those that replace it."""


class Conversion:
    """The GGUF settings for a config.json, and the edits that its tensors need.

    An architecture's `from_transformers` makes one, and adds what is particular to it.
    `defaults` are those of transformers' configuration class, since a file may leave them out.
    """

    def __init__(self, config: Settings, architecture: str, **defaults: Any) -> None:
        values = {config.prefix + key: value for key, value in defaults.items()} | dict(config.values)
        self.config = config = noting(replace(config, values=values))
        self.architecture, self.layers = architecture, config.size("num_hidden_layers")
        self.width, self.heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.head_size = config.size("head_dim", self.width // self.heads)
        self.context = config.size("max_position_embeddings")
        self.tied = config.flag("tie_word_embeddings", False)
        self.settings: dict[str, Any] = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "attention.head_count": self.heads,
            "attention.head_count_kv": config.size("num_key_value_heads", self.heads),
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
        }
        self.names: dict[str, str] = {}  # within a layer, where the gguf package's table does not serve
        self.outer_names: dict[str, str] = {}  # the same outside the layers, without a leading "model."
        self.named_as = ""  # another architecture, whose table serves where the gguf package lacks this one's
        self.unused: tuple[str, ...] = ()  # the starts of transformers' names of tensors to leave out
        self.edits: list[tuple[tuple[str, ...], Edit]] = []  # each for the names with one of some endings
        self.packed: tuple[str, ...] = ()  # the endings of the names of tensors that hold bytes
        self.tensors: dict[str, Entry] = {}  # that come from settings
        # The starts of the names in the layer for multi-token prediction, and what they are within a layer.
        self.guessing: Mapping[str, str] = {}
        self.moved: dict[str, str] = {}  # the starts of names to replace before anything else

    def keep_guessing_layer(self) -> None:
        """Adds the first layer for multi-token prediction, if there is one. It is otherwise left out."""
        if self.guessing:
            start = f"model.layers.{self.layers}."
            self.moved = {theirs: start + ours for theirs, ours in self.guessing.items()}
            self.unused = *self.unused[1:], f"{start}embed_tokens.", f"{start}shared_head.head."
            parts = "eh_proj", "enorm", "hnorm", "shared_head.norm"
            self.names |= {f"{part}.weight": f"nextn.{part.replace('.', '_')}.weight" for part in parts}
            for key, values in self.settings.items():
                if type(values) is list and key.endswith(("_layers", "head_count_kv", "feed_forward_length")):
                    self.settings[key] = [*values, False if key.endswith("_layers") else max(values)]
            self.settings |= {"block_count": self.layers + 1, GUESSING_LAYERS: 1}

    def edit(self, *endings: str, to: Callable[[Entry], Entry]) -> None:
        self.edits.append((endings, lambda name, entry: {name: to(entry)}))

    def reorder_rows(self, *endings: str, count: int, order: Callable[[], entries.Indices]) -> None:
        """Reorders the tensors that have `count` rows. Others are refused later for their shape."""

        def reordered(entry: Entry) -> Entry:
            return entries.rows(entry, order()) if entry.shape[:1] == (count,) else entry

        self.edit(*endings, to=reordered)

    def halve(self, fused: str, first: str, second: str) -> None:
        """Splits the matrices whose names end in `fused` into their upper and lower halves."""

        def halves(name: str, entry: Entry) -> dict[str, Entry]:
            if len(entry.shape) < 2 or not entry.nbytes:
                raise FormatError(f"tensor {name!r:.80} has shape {entry.shape}, and must be a matrix")
            parts = zip((first, second), np.array_split(np.arange(entry.shape[-2]), 2))
            return {name.removesuffix(fused) + ending: entries.rows(entry, rows) for ending, rows in parts}

        self.edits.append(((fused,), halves))

    def layer_types(self, *known: str) -> list[str] | None:
        """Returns each layer's kind, if config.json lists them."""
        if self.config.get("layer_types") is None:
            return None
        if len(types := self.config.list_of("layer_types", str)) != self.layers:
            raise self.config.error("layer_types must have a value for each layer")
        if unknown := set(types) - set(known):
            raise self.config.unsupported("layer_types", f"a layer of type {min(unknown)!r:.80}")
        return types

    def add_window(self, period: int | None = None) -> None:
        """The window is on every layer, or with a period, on those that `layer_types` or else that names."""
        self.settings["attention.sliding_window"] = optional_size(self.config, "sliding_window")
        if period:
            types = self.layer_types("sliding_attention", "full_attention")
            pattern = [kind == "sliding_attention" for kind in types] if types else period
            self.settings["attention.sliding_window_pattern"] = pattern

    def add_experts(self, count: int, used: str = "num_experts_per_tok") -> None:
        self.settings |= {"expert_count": count, "expert_used_count": self.config.size(used)}

    def expert_count(self) -> int:
        """Returns the number of experts, under either of transformers' names for it."""
        return max(optional_size(self.config, key) for key in ("num_experts", "num_local_experts"))

    def rope_parameters(self) -> Settings:
        """transformers 5 writes rope_parameters. Before, it was rope_scaling, with rope_theta beside it."""
        return self.config.section("rope_scaling" if self.config.get("rope_scaling") else "rope_parameters")

    def add_rope(
        self, rope: Settings | None = None, *, partial: bool = False, own: Collection[str] = ()
    ) -> None:
        """Adds RoPE's settings. `partial` says whether the architecture can rotate a part of each head.

        `own` are the parameters that only some architectures have, such as YaRN's `mscale`.
        """
        config, rope = self.config, rope or self.rope_parameters()
        refuse_unknown_parameters(rope, own)
        for settings in () if partial else (config, rope):
            settings.expect("partial_rotary_factor", 1, "partial RoPE")
        share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0))
        base, size = (
            rope.number("rope_theta", config.number("rope_theta", 1e4)),
            self.head_size * min(share, 1),
        )
        self.settings |= {"rope.freq_base": base, "rope.dimension_count": int(size)}
        scaling = self._scaling(rope, base, own)
        self.settings |= {f"rope.scaling.{key}": value for key, value in scaling.items()}

    def add_sections(self, *usual: int) -> None:
        """Adds how many of RoPE's pairs follow an image's time, its rows and its columns."""
        sections = self.rope_parameters().list_of("mrope_section", int, default=list(usual))
        self.settings["rope.dimension_sections"] = [*sections, 0, 0, 0, 0][:4]

    def _scaling(self, rope: Settings, base: float, own: Collection[str]) -> dict[str, Any]:
        key = "type" if rope.get("rope_type") is None else "rope_type"
        match rope.text(key, None if rope.get("factor") else "default"):
            case "default":
                return {}
            case "linear":
                return {"type": "linear", "factor": rope.number("factor")}
            case "llama3":
                original, size = rope.size(ORIGINAL), min(self.settings["rope.dimension_count"], LARGEST_HEAD)
                factor, low, high = map(rope.number, ("factor", "low_freq_factor", "high_freq_factor"))
                divisors = llama3_divisors(
                    base ** -(np.arange(0, size, 2) / size), factor, low, high, original
                )
                self.tensors["rope_freqs.weight"] = entries.from_values(divisors)
                return {}
            case "yarn":
                return self._yarn(rope, own)
            case "longrope" | "su":
                return self._longrope(rope)
            case kind:
                raise rope.unsupported(key, f"the RoPE scaling {kind!r:.80}")

    def _original_context(self, rope: Settings) -> int:
        return self.config.size(ORIGINAL, rope.size(ORIGINAL, self.context))

    def _yarn(self, rope: Settings, own: Collection[str]) -> dict[str, Any]:
        for key in MSCALES:
            if key not in own:
                rope.expect(key, 0, "this form of YaRN")
        rope.expect("extrapolation_factor", 1, "this form of YaRN")
        original = self._original_context(rope)
        factor = rope.number("factor", self.context / original)
        default = usual = usual_magnitude(factor)
        above, below = (optional_number(rope, key) for key in MSCALES)
        if above and below:
            default = usual_magnitude(factor, above) / usual_magnitude(factor, below)
        return {
            "type": "yarn",
            "factor": factor,
            "original_context_length": original,
            "attn_factor": rope.number("attention_factor", default) / usual * rope.number("attn_factor", 1.0),
            "yarn_beta_fast": rope.number("beta_fast", 32.0),
            "yarn_beta_slow": rope.number("beta_slow", 1.0),
            "yarn_truncate": rope.flag("truncate", True),
        }

    def _longrope(self, rope: Settings) -> dict[str, Any]:
        for length in "long", "short":
            factors = rope.list_of(f"{length}_factor", float, int)
            self.tensors[f"rope_factors_{length}.weight"] = entries.from_values(factors)
        original = self._original_context(rope)
        factor = max(rope.number("factor", self.context / original), 1)
        magnitude = rope.number("attention_factor", sqrt(1 + log(factor) / log(max(original, 2))))
        return {"original_context_length": original, "attn_factor": magnitude}
