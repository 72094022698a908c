"""A model's settings and weights as GGUF lays them out, whichever kind of file they came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.checkpoint.lora import Lora
from cera_wgpu.llm.checkpoint.refusals import (
    GGUF,
    GGUF_POSITIONS,
    noting,
    refuse_unknown_positions,
    refuse_unread,
    unread,
)
from cera_wgpu.llm.checkpoint.settings import Settings

EPSILON = "attention.layer_norm_rms_epsilon"
GUESSING_LAYERS = "nextn_predict_layers"  # the last ones, which serve only for multi-token prediction


def optional_size(settings: Settings, key: str) -> int:
    """Returns 0 for a size that is absent, or 0."""
    return settings.size(key) if settings.get(key) else 0


def optional_number(settings: Settings, key: str) -> float | None:
    """Returns None for a number that is absent, or 0."""
    return settings.number(key) if settings.get(key) else None


@dataclass(frozen=True)
class Config:
    """The sizes that every architecture has. It reads whatever else it needs from `settings`."""

    settings: Settings  # the keys under the architecture's name
    layers: int
    width: int
    heads: int
    head_size: int
    context: int  # the longest sequence that the model was trained for, or that its RoPE is stretched to
    eps: float
    guesses: bool = False  # the first layer for multi-token prediction is wanted

    def of_layer(self, key: str, layer: int) -> Settings:
        """Returns the settings, with the layer's own value if the key has a list of them."""
        if type(values := self.settings.get(key)) is not list:
            return self.settings
        if len(values) < self.layers:
            raise self.settings.error(f"{self.settings.prefix}{key} must have a value for each layer")
        return replace(self.settings, values={self.settings.prefix + key: values[layer]})

    def kv_heads(self, layer: int) -> int:
        count = self.of_layer("attention.head_count_kv", layer).size("attention.head_count_kv", self.heads)
        if self.heads % count:
            raise self.settings.error(f"{self.heads} heads cannot share {count} key and value heads")
        return count

    def window(self) -> int | None:
        """Returns how many tokens a window layer sees, unless that is all of them."""
        size = optional_size(self.settings, "attention.sliding_window")
        return size if 0 < size < self.context else None

    def slides(self, layer: int, period: int) -> bool:
        """Returns whether a layer has a window. Unless the file says, all but each `period`th do."""
        key = "attention.sliding_window_pattern"
        if type(self.settings.get(key)) is list:
            return bool(self.of_layer(key, layer).get(key))
        return (layer + 1) % self.settings.size(key, period) != 0

    def refuse_unread(self) -> None:
        """Raises for a setting that would change the results, once the network has read what it uses."""
        settings, window = self.settings, "attention.sliding_window"
        if unread(settings, window) and self.window():
            raise settings.unsupported(window, "a sliding window")
        refuse_unread(settings, GGUF)
        refuse_unknown_positions(
            settings, GGUF_POSITIONS | (set() if self.window() else {f"{window}_pattern"})
        )


def _longest_sequence(settings: Settings) -> int:
    """Users turn on scaling in config.json and leave its length as it was, so the product counts too."""
    stated, scaling = settings.size("context_length"), settings.under("rope.scaling")
    kind = scaling.text("type", "linear")
    original = optional_size(scaling, "original_context_length") or (stated if kind == "yarn" else 0)
    factor = (optional_number(scaling, "factor") or 1) if kind in ("linear", "yarn") else 1
    return max(stated, int(min(original * factor, 2**31 - 1)))


@dataclass(frozen=True)
class Checkpoint:
    metadata: Settings
    tensors: Mapping[str, Entry]
    projector: "Checkpoint | None" = None  # the vision tower, as an mmproj file holds it
    blind: str = ""  # why a tower that the model has cannot be used
    adapters: Mapping[str, Mapping[str, Lora]] = field(default_factory=dict)  # by name, and then by matrix

    @property
    def architecture(self) -> str:
        return self.metadata.text("general.architecture")

    def config(self, guesses: bool = False) -> Config:
        """Returns a new Config, which notes the settings that are read."""
        settings = noting(self.metadata).under(self.architecture)
        width, heads = settings.size("embedding_length"), settings.size("attention.head_count")
        head_size = settings.size("attention.key_length", width // heads)
        if self.architecture != "deepseek2":  # whose value is a part of its key
            settings.expect("attention.value_length", head_size, "a value size other than the key size")
        layers, context = settings.size("block_count"), _longest_sequence(settings)
        named = settings.get(EPSILON) is not None or settings.get("attention.layer_norm_epsilon") is None
        eps = settings.number(EPSILON if named else "attention.layer_norm_epsilon")  # Nemotron-H's key
        return Config(settings, layers, width, heads, head_size, context, eps, guesses)
