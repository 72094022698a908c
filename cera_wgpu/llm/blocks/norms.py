"""The norms before and after blocks."""

from cera_wgpu.llm.checkpoint.config import Config
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.joins import add_normed
from cera_wgpu.nn.norm import rms_norm
from cera_wgpu.tensor import Tensor


class RMSNorm:
    """Returns rms_norm(x), with its weights times `scale`. A Linear can apply one inside its own kernel."""

    def __init__(self, config: Config, weights: Weights, name: str, scale: float = 1.0) -> None:
        self.weight, self.eps = weights.floats(name, config.width, scale=scale), config.eps

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, eps=self.eps)


class PostNorm:
    """Returns (rms_norm(x) + residual) * scale."""

    def __init__(self, config: Config, weights: Weights, name: str, scale: float = 1.0) -> None:
        self.norm, self.scale = RMSNorm(config, weights, f"{name}.weight"), scale

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return add_normed(x, self.norm.weight, residual, eps=self.norm.eps, scale=self.scale)
