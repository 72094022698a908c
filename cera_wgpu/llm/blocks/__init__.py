"""The parts that architectures are written with. Each loads its own weights, and is then called on states."""

from cera_wgpu.llm.blocks.attention import Attention
from cera_wgpu.llm.blocks.cache import Cache
from cera_wgpu.llm.blocks.ends import Embedding, Head
from cera_wgpu.llm.blocks.experts import ExpertMLPs, Experts, feed_forward
from cera_wgpu.llm.blocks.linear import Linear
from cera_wgpu.llm.blocks.mlp import GatedMLP
from cera_wgpu.llm.blocks.network import Network, PreNormLayer
from cera_wgpu.llm.blocks.norms import PostNorm, RMSNorm
from cera_wgpu.llm.blocks.recurrent import GatedDeltaNet, ShortConv
from cera_wgpu.llm.blocks.rope import plain_rope, rope_of

__all__ = [
    "Attention",
    "Cache",
    "Embedding",
    "ExpertMLPs",
    "Experts",
    "GatedDeltaNet",
    "GatedMLP",
    "Head",
    "Linear",
    "Network",
    "PostNorm",
    "PreNormLayer",
    "RMSNorm",
    "ShortConv",
    "feed_forward",
    "plain_rope",
    "rope_of",
]
