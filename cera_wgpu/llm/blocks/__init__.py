"""The parts that architectures are written with. Each loads its own weights, and is then called on states."""

from cera_wgpu.llm.blocks.attention import Attention
from cera_wgpu.llm.blocks.cache import Cache
from cera_wgpu.llm.blocks.ends import Embedding, Head
from cera_wgpu.llm.blocks.experts import ExpertMLPs, Experts, Router, feed_forward
from cera_wgpu.llm.blocks.guessing import with_guesser
from cera_wgpu.llm.blocks.latent import LatentAttention
from cera_wgpu.llm.blocks.linear import Linear
from cera_wgpu.llm.blocks.mamba import Mamba2
from cera_wgpu.llm.blocks.mlp import GatedMLP
from cera_wgpu.llm.blocks.network import Block, Network, PreNormLayer, generating_layers
from cera_wgpu.llm.blocks.norms import PostNorm, RMSNorm
from cera_wgpu.llm.blocks.recurrent import GatedDeltaNet, ShortConv
from cera_wgpu.llm.blocks.rope import plain_rope, rope_of

__all__ = [
    "Attention",
    "Block",
    "Cache",
    "Embedding",
    "ExpertMLPs",
    "Experts",
    "GatedDeltaNet",
    "GatedMLP",
    "Head",
    "LatentAttention",
    "Linear",
    "Mamba2",
    "Network",
    "PostNorm",
    "PreNormLayer",
    "RMSNorm",
    "Router",
    "ShortConv",
    "feed_forward",
    "generating_layers",
    "plain_rope",
    "rope_of",
    "with_guesser",
]
