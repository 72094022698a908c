"""Qwen3, dense or with experts: Llama with an RMS norm of each head of Q and of K."""

from cera_wgpu.llm.blocks import Attention, Cache, Embedding, Head, feed_forward, rope_of
from cera_wgpu.llm.checkpoint.config import Config
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.batch import Batch
from cera_wgpu.tensor import Tensor


class Qwen3:
    def __init__(self, config: Config, weights: Weights, cache: Cache) -> None:
        rope, bias = rope_of(config, weights), "blk.0.attn_q.bias" in weights
        self.embedding = Embedding(config, weights)
        self.layers = [
            (
                Attention(config, weights, i, cache, rope, bias=bias, qk_norm=True),
                feed_forward(config, weights, i),
            )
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
    conversion = Conversion(config, "qwen3", head_dim=128, use_sliding_window=False)
    conversion.add_rope()
    return conversion


def from_moe(config: Settings) -> Conversion:
    conversion = Conversion(config, "qwen3moe", num_key_value_heads=4, use_sliding_window=False)
    conversion.config.expect("use_sliding_window", False, "a sliding window")
    conversion.add_rope()
    conversion.add_experts(conversion.expert_count())
    conversion.settings["expert_weights_norm"] = conversion.config.flag("norm_topk_prob", False)
    return conversion
