"""From ids to states, and from states to logits."""

from cera_wgpu.llm.checkpoint.config import Config
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.joins import scaled_tanh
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
    """Returns the logits of final states. Without a matrix of its own, it shares the embedding's.

    The logits are multiplied by `scale`, and then limited to softcap * tanh(logit / softcap).
    """

    def __init__(
        self,
        config: Config,
        weights: Weights,
        embedding: Embedding,
        *,
        norm: str = "output_norm",
        scale: float = 1.0,
        softcap: float | None = None,
    ) -> None:
        self.eps, self.precision, self.softcap = config.eps, weights.precision, softcap
        self.shape = embedding.table.shape  # the vocabulary, and the width
        self.norm = weights.floats(f"{norm}.weight", config.width, scale=scale / (softcap or 1))
        tied = "output.weight" not in weights
        self.matrix = embedding.table if tied else weights.matrix("output.weight", *self.shape)

    def __call__(self, states: Tensor) -> Tensor:
        logits = normed_linear(states, self.norm, self.matrix, eps=self.eps, precision=self.precision)
        return scaled_tanh(logits, self.softcap) if self.softcap else logits
