"""The pre-norm transformer decoder that the architectures share."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cera_wgpu import nn
from cera_wgpu.llm.loading.checkpoint import Config
from cera_wgpu.llm.loading.weights import Weights
from cera_wgpu.ops.linear import linear
from cera_wgpu.ops.take import take
from cera_wgpu.tensor import Operand, Tensor, array


@dataclass(frozen=True)
class Layer:
    attention_gains: Tensor
    projections: list[tuple[Tensor, Tensor | None]]  # the weight and bias of Q, K and V, as one or as three
    head_gains: Tensor | None
    attention_out: Tensor
    feed_forward_gains: Tensor
    gate: Tensor
    up: Tensor
    down: Tensor


class Decoder:
    """An architecture overrides the methods that load what it adds."""

    def __init__(self, config: Config, weights: Weights, precision: str) -> None:
        self.config, self.precision = config, precision
        self.rope = nn.Rope(
            config.head_size,
            config.rope_base,
            pairing=config.rope_pairing,
            scaling=config.rope_scaling,
            device=weights.device,
        )
        shape = weights.rows("token_embd.weight"), config.width
        self.embeddings = weights.matrix("token_embd.weight", *shape)
        self.layers = [self._layer(weights, f"blk.{i}") for i in range(config.layers)]
        self.output_gains = weights.vector("output_norm.weight", config.width)
        self.output = (
            weights.matrix("output.weight", *shape) if "output.weight" in weights else self.embeddings
        )

    def biases(self, weights: Weights, sizes: dict[str, int]) -> list[NDArray[np.float32]] | None:
        """Of Q, K and V, given the names and sizes of those projections."""
        return None

    def head_gains(self, weights: Weights, block: str) -> Tensor | None:
        """Of an RMS norm of each head of Q and of K."""
        return None

    def _layer(self, weights: Weights, block: str) -> Layer:
        config, width = self.config, self.config.width
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        sizes = {f"{block}.attn_q": queries, f"{block}.attn_k": keys, f"{block}.attn_v": keys}
        matrices = weights.stacked({f"{name}.weight": size for name, size in sizes.items()}, width)
        biases = self.biases(weights, sizes)
        if biases and len(matrices) == 1:
            biases = [np.concatenate(biases)]
        hidden = weights.rows(f"{block}.ffn_gate.weight")
        return Layer(
            weights.vector(f"{block}.attn_norm.weight", width),
            [(w, array(biases[i], device=w.device) if biases else None) for i, w in enumerate(matrices)],
            self.head_gains(weights, block),
            weights.matrix(f"{block}.attn_output.weight", width, queries),
            weights.vector(f"{block}.ffn_norm.weight", width),
            weights.matrix(f"{block}.ffn_gate.weight", hidden, width),
            weights.matrix(f"{block}.ffn_up.weight", hidden, width),
            weights.matrix(f"{block}.ffn_down.weight", width, hidden),
        )

    def states(self, ids: Operand, cache: nn.KVCache) -> Tensor:
        """The last layer's output for tokens that follow those in the cache, which then holds them too."""
        eps, precision = self.config.eps, self.precision
        x = take(self.embeddings, ids)
        for i, layer in enumerate(self.layers):
            qkv = [
                nn.normed_linear(x, layer.attention_gains, w, bias, eps=eps, precision=precision)
                for w, bias in layer.projections
            ]
            mixed = nn.attention(cache, *qkv, layer=i, rope=self.rope, gains=layer.head_gains, eps=eps)
            x = linear(mixed, layer.attention_out, residual=x, precision=precision)
            hidden = nn.normed_swiglu(
                x, layer.feed_forward_gains, layer.gate, layer.up, eps=eps, precision=precision
            )
            x = linear(hidden, layer.down, residual=x, precision=precision)
        cache.advance(x.shape[0])
        return x

    def logits(self, states: Tensor) -> Tensor:
        return nn.normed_linear(
            states, self.output_gains, self.output, eps=self.config.eps, precision=self.precision
        )
