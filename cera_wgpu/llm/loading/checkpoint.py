"""A model's description and weights, the same whichever kind of file they came from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cera_wgpu.io.entry import Entry


@dataclass(frozen=True)
class Config:
    architecture: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    context: int  # that the model was trained for
    eps: float
    rope_base: float
    rope_pairing: str  # "adjacent" or "halves"
    rope_scaling: Mapping[str, Any] | None  # as nn.Rope takes it

    def blocks(self) -> Iterator[str]:
        """Yields the start of the names of each layer's tensors."""
        return (f"blk.{i}" for i in range(self.layers))


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    tensors: Mapping[str, Entry]  # by their GGUF names
