"""Qwen2 and Qwen2.5: Llama with a bias on Q, K and V."""

from cera_wgpu.llm.blocks import Attention, Cache, Embedding, GatedMLP, Head, Network, PreNormLayer, rope_of
from cera_wgpu.llm.checkpoint.config import Config
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights


def network(config: Config, weights: Weights, cache: Cache) -> Network:
    rope, embedding = rope_of(config, weights), Embedding(config, weights)
    layers = [
        PreNormLayer(Attention(config, weights, i, cache, rope, bias=True), GatedMLP(config, weights, i))
        for i in range(config.layers)
    ]
    return Network(embedding, layers, Head(config, weights, embedding))


def from_transformers(config: Settings) -> Conversion:
    conversion = Conversion(config, "qwen2", use_sliding_window=False)
    conversion.add_rope()
    return conversion
