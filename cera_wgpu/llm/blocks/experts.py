"""The feed-forward block of a mixture of experts."""

from cera_wgpu.llm.blocks.mlp import GatedMLP, mlp_matrices
from cera_wgpu.llm.checkpoint.config import Config, optional_size
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.experts import expert_mlp, route
from cera_wgpu.model_ops.joins import gated
from cera_wgpu.nn.norm import rms_norm
from cera_wgpu.ops.linear import linear
from cera_wgpu.ops.swiglu import swiglu
from cera_wgpu.tensor import Tensor


class ExpertMLPs:
    """Returns the residual plus the chosen experts' gated MLPs of x, each times its weight."""

    def __init__(self, config: Config, weights: Weights, layer: int, activation: str) -> None:
        self.count, self.used = (
            config.settings.size("expert_count"),
            config.settings.size("expert_used_count"),
        )
        if self.used > self.count:
            raise config.settings.error(f"a token cannot use {self.used} of {self.count} experts")
        self.activation, self.precision = activation, weights.precision
        self.matrices = mlp_matrices(weights, f"blk.{layer}.ffn_{{}}_exps.weight", config.width, self.count)
        self.biases = [
            weights.optional(f"blk.{layer}.ffn_{part}_exps.bias", *matrix.shape[:2])
            for part, matrix in zip(("gate", "up", "down"), self.matrices)
        ]

    def __call__(self, x: Tensor, ids: Tensor, shares: Tensor, residual: Tensor | None = None) -> Tensor:
        return expert_mlp(
            x,
            ids,
            shares,
            *self.matrices,
            activation=self.activation,
            gate_bias=self.biases[0],
            up_bias=self.biases[1],
            down_bias=self.biases[2],
            residual=residual,
            precision=self.precision,
        )


class Experts:
    """Returns the residual plus a mixture of the experts that score best for rms_norm(x).

    With `shared`, a file can add an expert that every token uses, perhaps times the sigmoid of a gate.
    """

    def __init__(
        self,
        config: Config,
        weights: Weights,
        layer: int,
        *,
        norm: str = "ffn_norm",
        scoring: str = "softmax",
        activation: str = "silu",
        shared: bool = False,
    ) -> None:
        block, width = f"blk.{layer}", config.width
        self.eps, self.scoring, self.precision = config.eps, scoring, weights.precision
        self.normalize = config.settings.flag("expert_weights_norm", True)
        self.norm = weights.floats(f"{block}.{norm}.weight", width)
        self.experts = ExpertMLPs(config, weights, layer, activation)
        self.router = weights.matrix(f"{block}.ffn_gate_inp.weight", self.experts.count, width)
        self.router_bias = weights.optional(f"{block}.ffn_gate_inp.bias", self.experts.count)
        self.selection_bias = weights.optional(f"{block}.exp_probs_b.bias", self.experts.count)
        self.shared, self.shared_gate = None, None
        if shared and optional_size(config.settings, "expert_shared_feed_forward_length"):
            self.shared = mlp_matrices(weights, f"{block}.ffn_{{}}_shexp.weight", width)
            if (name := f"{block}.ffn_gate_inp_shexp.weight") in weights:
                shape = (1, width) if weights.rows(name) else (width,)
                self.shared_gate = weights.floats(name, *shape).reshape(1, width)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = rms_norm(x, self.norm, eps=self.eps)
        # A small error in a score can change the choice, so the router is always exact.
        ids, shares = route(
            linear(x, self.router, self.router_bias),
            self.experts.used,
            scoring=self.scoring,
            normalize=self.normalize,
            selection_bias=self.selection_bias,
        )
        if self.shared:
            gate, up, down = self.shared
            hidden = swiglu(x, gate, up, precision=self.precision)
            if self.shared_gate is not None:
                hidden = gated(hidden, linear(x, self.shared_gate), "sigmoid")
            residual = linear(hidden, down, residual=residual, precision=self.precision)
        return self.experts(x, ids, shares, residual)


def feed_forward(
    config: Config, weights: Weights, layer: int, *, norm: str = "ffn_norm", shared: bool = False
) -> Experts | GatedMLP:
    """Returns experts if the model has them, and otherwise one MLP."""
    if optional_size(config.settings, "expert_count"):
        return Experts(config, weights, layer, norm=norm, shared=shared)
    return GatedMLP(config, weights, layer, norm=norm)
