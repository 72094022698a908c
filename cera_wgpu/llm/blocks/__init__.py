"""The parts that architectures are written with. Each loads its own weights, and is then called on states."""

from cera_wgpu.llm.blocks.attention import Attention, rope_of
from cera_wgpu.llm.blocks.cache import Cache
from cera_wgpu.llm.blocks.ends import Embedding, Head
from cera_wgpu.llm.blocks.mlp import GatedMLP

__all__ = ["Attention", "Cache", "Embedding", "GatedMLP", "Head", "rope_of"]
