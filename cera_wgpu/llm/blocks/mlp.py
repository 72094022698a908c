"""The feed-forward block, and the norm that some models put after a block."""

from cera_wgpu.llm.checkpoint.config import Config
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.fused import gated_mlp
from cera_wgpu.model_ops.joins import add_normed
from cera_wgpu.tensor import Tensor


class GatedMLP:
    """Returns down(activation(gate(n)) * up(n)) + residual, where n is rms_norm(x)."""

    def __init__(
        self,
        config: Config,
        weights: Weights,
        layer: int,
        *,
        activation: str = "silu",
        norm: str = "ffn_norm",
    ) -> None:
        self.eps, self.activation, self.precision = config.eps, activation, weights.precision
        self.norm = weights.floats(f"blk.{layer}.{norm}.weight", config.width)
        self.matrices = mlp_matrices(weights, f"blk.{layer}.ffn_{{}}.weight", config.width)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return gated_mlp(
            x,
            self.norm,
            *self.matrices,
            activation=self.activation,
            residual=residual,
            eps=self.eps,
            precision=self.precision,
        )


def mlp_matrices(weights: Weights, name: str, width: int, *experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gate, up and down matrices, whose names fill in the braces of `name`."""
    gate, up, down, fused = map(name.format, ("gate", "up", "down", "gate_up"))
    if fused in weights:
        weights.unfuse(fused, dict.fromkeys((gate, up), weights.rows(fused) // 2), width, *experts)
    hidden = weights.rows(gate)
    return (
        weights.matrix(gate, *experts, hidden, width),
        weights.matrix(up, *experts, hidden, width),
        weights.matrix(down, *experts, width, hidden),
    )


class PostNorm:
    """Returns (rms_norm(x) + residual) * scale."""

    def __init__(self, config: Config, weights: Weights, name: str, scale: float = 1.0) -> None:
        self.weight, self.eps, self.scale = weights.floats(f"{name}.weight", config.width), config.eps, scale

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return add_normed(x, self.weight, residual, eps=self.eps, scale=self.scale)
