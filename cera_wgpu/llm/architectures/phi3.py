"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, and perhaps a window, partial RoPE and LongRoPE."""

from cera_wgpu.llm.blocks import Attention, Cache, Embedding, GatedMLP, Head, rope_of
from cera_wgpu.llm.checkpoint.config import Config
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.batch import Batch
from cera_wgpu.tensor import Tensor


class Phi3:
    def __init__(self, config: Config, weights: Weights, cache: Cache) -> None:
        rope, window = rope_of(config, weights, partial=True), config.window()
        self.embedding = Embedding(config, weights)
        self.layers = []
        for i in range(config.layers):
            gate, up = f"blk.{i}.ffn_gate.weight", f"blk.{i}.ffn_up.weight"
            weights.unfuse(up, dict.fromkeys((gate, up), weights.rows(up) // 2), config.width)
            attention = Attention(config, weights, i, cache, rope, window=window)
            self.layers.append((attention, GatedMLP(config, weights, i)))
        self.head = Head(config, weights, self.embedding)

    def __call__(self, ids: Tensor, batch: Batch) -> Tensor:
        x = self.embedding(ids)
        for attention, mlp in self.layers:
            x = attention(x, batch, residual=x)
            x = mlp(x, residual=x)
        return x


def from_transformers(config: Settings) -> Conversion:
    conversion = Conversion(config, "phi3", rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    conversion.add_rope(partial=True)
    conversion.add_window()
    return conversion
