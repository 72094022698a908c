"""Qwen2 and Qwen2.5: Llama with a bias on Q, K and V."""

from cera_wgpu.llm.blocks import Attention, Cache, Embedding, GatedMLP, Head, rope_of
from cera_wgpu.llm.checkpoint.config import Config
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.batch import Batch
from cera_wgpu.tensor import Tensor


class Qwen2:
    def __init__(self, config: Config, weights: Weights, cache: Cache) -> None:
        rope = rope_of(config, weights)
        self.embedding = Embedding(config, weights)
        self.layers = [
            (Attention(config, weights, i, cache, rope, bias=True), GatedMLP(config, weights, i))
            for i in range(config.layers)
        ]
        self.head = Head(config, weights, self.embedding)

    def __call__(self, ids: Tensor, batch: Batch) -> Tensor:
        x = self.embedding(ids)
        for attention, mlp in self.layers:
            x = attention(x, batch, residual=x)
            x = mlp(x, residual=x)
        return x


def from_transformers(config: Settings) -> Conversion:
    conversion = Conversion(config, "qwen2", use_sliding_window=False)
    conversion.add_rope()
    return conversion
