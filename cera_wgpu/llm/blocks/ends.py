"""From ids to states, and from states to logits."""

from cera_wgpu.llm.blocks.linear import Linear
from cera_wgpu.llm.blocks.low_rank import LowRank, LowRankTable
from cera_wgpu.llm.blocks.norms import RMSNorm
from cera_wgpu.llm.checkpoint.config import Config
from cera_wgpu.llm.checkpoint.pooling import CLASSIFIER
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.joins import scaled_tanh
from cera_wgpu.ops.take import take
from cera_wgpu.tensor import Tensor


class Embedding:
    """Returns the states of ids, times `scale`."""

    def __init__(self, config: Config, weights: Weights, scale: float = 1.0) -> None:
        self.scale = scale
        self.table = weights.matrix("token_embd.weight", weights.rows("token_embd.weight"), config.width)
        loras = weights.take_loras("token_embd.weight")
        self.low_rank = LowRankTable(weights, "token_embd", loras, self.table.shape) if any(loras) else None

    def __call__(self, ids: Tensor) -> Tensor:
        x = take(self.table, ids)
        if self.low_rank and self.low_rank.selection.active:
            x = x + self.low_rank.added(ids)
        return x if self.scale == 1 else x * self.scale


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
        self.softcap = softcap
        self.shape = embedding.table.shape  # the vocabulary, and the width
        self.norm = RMSNorm(config, weights, f"{norm}.weight", scale=scale / (softcap or 1))
        if "output.weight" in weights:
            self.output = Linear.load(weights, "output", *self.shape)
        else:
            rows = {"output": self.shape[0]}
            low_rank = LowRank.load(weights, rows, config.width)
            self.output = Linear(rows, (embedding.table,), None, weights.precision, low_rank=low_rank)
        self.classifier, self.features_width = None, config.width
        if f"{CLASSIFIER}.weight" in weights:
            self.features_width = min(weights.rows(f"{CLASSIFIER}.weight"), 2)
            self.classifier = Linear.load(weights, CLASSIFIER, self.features_width, config.width).exact()

    def features(self, states: Tensor) -> Tensor:
        """Returns what a model for search pools: the normed states, or a reranker's logits of yes and no."""
        return self.classifier(self.norm(states)) if self.classifier else self.norm(states)

    def __call__(self, states: Tensor) -> Tensor:
        logits = self.output.after(self.norm, states)
        return scaled_tanh(logits, self.softcap) if self.softcap else logits
