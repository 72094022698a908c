"""The feed-forward block."""

from cera_wgpu.llm.loading.checkpoint import Config
from cera_wgpu.llm.loading.weights import Weights
from cera_wgpu.nn.fused import gated_mlp
from cera_wgpu.tensor import Tensor


class GatedMLP:
    """Returns x + down(silu(gate(n)) * up(n)), where n is rms_norm(x)."""

    def __init__(self, config: Config, weights: Weights, block: str) -> None:
        width, hidden = config.width, weights.rows(f"{block}.ffn_gate.weight")
        self.eps, self.precision = config.eps, weights.precision
        self.norm = weights.vector(f"{block}.ffn_norm.weight", width)
        self.gate = weights.matrix(f"{block}.ffn_gate.weight", hidden, width)
        self.up = weights.matrix(f"{block}.ffn_up.weight", hidden, width)
        self.down = weights.matrix(f"{block}.ffn_down.weight", width, hidden)

    def __call__(self, x: Tensor) -> Tensor:
        matrices = self.gate, self.up, self.down
        return gated_mlp(x, self.norm, *matrices, residual=x, eps=self.eps, precision=self.precision)
