"""From ids to states, and from states to logits."""

from cera_wgpu.llm.loading.checkpoint import Config
from cera_wgpu.llm.loading.weights import Weights
from cera_wgpu.nn.norm import normed_linear
from cera_wgpu.ops.take import take
from cera_wgpu.tensor import Tensor


class Embedding:
    """Returns the states of ids."""

    def __init__(self, config: Config, weights: Weights) -> None:
        self.table = weights.matrix("token_embd.weight", weights.rows("token_embd.weight"), config.width)

    def __call__(self, ids: Tensor) -> Tensor:
        return take(self.table, ids)


class Head:
    """Returns the logits of final states. Without a matrix of its own, it shares the embedding's."""

    def __init__(self, config: Config, weights: Weights, embedding: Embedding) -> None:
        self.eps, self.precision = config.eps, weights.precision
        self.shape = embedding.table.shape  # the vocabulary, and the width
        self.norm = weights.vector("output_norm.weight", config.width)
        tied = "output.weight" not in weights
        self.matrix = embedding.table if tied else weights.matrix("output.weight", *self.shape)

    def __call__(self, states: Tensor) -> Tensor:
        return normed_linear(states, self.norm, self.matrix, eps=self.eps, precision=self.precision)
