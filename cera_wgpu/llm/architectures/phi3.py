"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, and perhaps a window, partial RoPE and LongRoPE."""

from cera_wgpu.llm.blocks import Attention, Cache, Embedding, GatedMLP, Head, Network, PreNormLayer, rope_of
from cera_wgpu.llm.checkpoint.config import Config
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights


def network(config: Config, weights: Weights, cache: Cache) -> Network:
    rope, window = rope_of(config, weights, partial=True), config.window()
    embedding, layers = Embedding(config, weights), []
    for i in range(config.layers):
        gate, up = f"blk.{i}.ffn_gate.weight", f"blk.{i}.ffn_up.weight"
        weights.unfuse(up, dict.fromkeys((gate, up), weights.rows(up) // 2), config.width)
        attention = Attention(config, weights, i, cache, rope, window=window)
        layers.append(PreNormLayer(attention, GatedMLP(config, weights, i)))
    return Network(embedding, layers, Head(config, weights, embedding))


def from_transformers(config: Settings) -> Conversion:
    conversion = Conversion(config, "phi3", rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    conversion.add_rope(partial=True)
    conversion.add_window()
    return conversion
