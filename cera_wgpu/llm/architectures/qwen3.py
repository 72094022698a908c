"""Qwen3's dense models: Llama with an RMS norm of each head of Q and of K."""

from cera_wgpu.llm.blocks import Attention, Cache, Embedding, GatedMLP, Head, rope_of
from cera_wgpu.llm.loading.checkpoint import Config
from cera_wgpu.llm.loading.weights import Weights
from cera_wgpu.nn.batch import Batch
from cera_wgpu.tensor import Tensor


class Qwen3:
    def __init__(self, config: Config, weights: Weights, cache: Cache) -> None:
        rope, bias = rope_of(config, weights), "blk.0.attn_q.bias" in weights
        self.embedding = Embedding(config, weights)
        self.layers = [
            (
                Attention(config, weights, block, cache, rope, bias=bias, qk_norm=True),
                GatedMLP(config, weights, block),
            )
            for block in config.blocks()
        ]
        self.head = Head(config, weights, self.embedding)

    def __call__(self, ids: Tensor, batch: Batch) -> Tensor:
        x = self.embedding(ids)
        for attention, mlp in self.layers:
            x = mlp(attention(x, batch))
        return x
