"""The feed-forward block."""

from cera_wgpu.llm.blocks.linear import GatedLinears
from cera_wgpu.llm.blocks.norms import RMSNorm
from cera_wgpu.llm.checkpoint.config import Config
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.batch import Batch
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
        self.activation = activation
        self.norm = RMSNorm(config, weights, f"blk.{layer}.{norm}.weight")
        self.linears = GatedLinears.load(weights, f"blk.{layer}.ffn_{{}}", config.width)

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        return self.linears.after(self.norm, x, self.activation, residual)
