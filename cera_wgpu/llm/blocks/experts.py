"""The feed-forward block of a mixture of experts."""

from functools import partial

from cera_wgpu.llm.blocks.linear import GATES, GatedLinears, Linear
from cera_wgpu.llm.blocks.mlp import GatedMLP
from cera_wgpu.llm.blocks.norms import RMSNorm
from cera_wgpu.llm.checkpoint.config import Config, optional_number, optional_size
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.batch import Batch
from cera_wgpu.model_ops.expert_cache import ExpertCache
from cera_wgpu.model_ops.experts import expert_mlp, route
from cera_wgpu.model_ops.joins import gated
from cera_wgpu.model_ops.router import normed_logits
from cera_wgpu.ops import reductions
from cera_wgpu.ops.expert_linear import expert_linear
from cera_wgpu.ops.take import take
from cera_wgpu.tensor import Tensor


def expert_counts(config: Config) -> tuple[int, int]:
    """Returns how many experts a layer has, and how many of them a token uses."""
    count, used = config.settings.size("expert_count"), config.settings.size("expert_used_count")
    if used > count:
        raise config.settings.error(f"a token cannot use {used} of {count} experts")
    return count, used


class Router:
    """Chooses the experts that score best for each token, and their shares.

    With `grouped`, as in DeepSeek-V3, a file can limit the choice to the best groups of experts and scale the
    shares, which are normalized only if it says so.
    """

    def __init__(self, config: Config, weights: Weights, layer: int, scoring: str, grouped: bool) -> None:
        block, settings, (count, self.used) = f"blk.{layer}", config.settings, expert_counts(config)
        self.scoring, self.normalize = scoring, settings.flag("expert_weights_norm", not grouped)
        self.scale, self.groups = 1.0, (1, 1)
        if grouped:
            self.scale = optional_number(settings, "expert_weights_scale") or 1.0
            self.groups = expert_groups(
                settings, count, self.used, "expert_group_count", "expert_group_used_count"
            )
        self.logits = Linear.load(weights, f"{block}.ffn_gate_inp", count, config.width, bias=None).exact()
        self.selection_bias = weights.optional(f"{block}.exp_probs_b.bias", count)
        if self.groups != (1, 1) and self.selection_bias is None:
            raise settings.unsupported(
                "expert_group_count", "a choice among groups of experts without a bias"
            )

    def after(self, norm: RMSNorm, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Returns norm(x), and the ids and shares for it."""
        linear = self.logits
        if linear.adapters or linear.scales:
            logits = linear(x := norm(x))
        else:
            x, logits = normed_logits(x, norm.weight, linear.matrix, linear.bias, norm.eps)
        return x, *route(
            logits,
            self.used,
            scoring=self.scoring,
            normalize=self.normalize,
            selection_bias=self.selection_bias,
            scale=self.scale,
            groups=self.groups,
            batch=batch,
        )


def expert_groups(settings: Settings, experts: int, used: int, key: str, kept_key: str) -> tuple[int, int]:
    """Returns the number of groups of experts and how many a token chooses from, or (1, 1) if that is all."""
    count = optional_size(settings, key) or 1
    if (kept := optional_size(settings, kept_key) or count) == count:
        return 1, 1
    if experts % count or experts < 2 * count or kept > count or used > experts // count * kept:
        raise settings.error(f"a token cannot use {used} of {experts} experts from {kept} of {count} groups")
    return count, kept


class ExpertMLPs:
    """Returns the residual plus the chosen experts' gated MLPs of x, each times its weight."""

    def __init__(self, config: Config, weights: Weights, layer: int, activation: str) -> None:
        self.count, self.used = expert_counts(config)
        self.activation = activation
        name = f"blk.{layer}.ffn_{{}}_exps"
        self.linears = GatedLinears.load(weights, name, config.width, self.count)
        # Files can scale each expert's matrices. Without biases, up's and down's scale the whole result.
        self.gate_scales = self.output_scales = None
        if activation in GATES and all(part.bias is None for part in self.linears):
            gate, up, down = (
                weights.scales(name.format(part), self.count) for part in ("gate", "up", "down")
            )
            self.gate_scales, self.output_scales = (
                weights.constant(name, scales[:, None]) if (scales != 1).any() else None
                for scales in (gate, up * down)
            )
        self.cache = None
        if (slots := weights.residence.slots.get(layer)) and self.gate_scales is None:
            stacks = [part.matrix for part in self.linears], [part.bias for part in self.linears]
            self.cache = ExpertCache([*stacks[0], *stacks[1]], slots)

    def __call__(self, x: Tensor, ids: Tensor, shares: Tensor, residual: Tensor | None = None) -> Tensor:
        gate, up, down = self.linears
        if self.output_scales is not None:
            shares = shares * take(self.output_scales, ids).reshape(*ids.shape)
        if self.gate_scales is not None:  # which apply before the activation, so the matmuls run one by one
            project = partial(expert_linear, ids=ids, precision=gate.precision)
            gates = project(x, gate.matrix) * take(self.gate_scales, ids)
            outputs = project(gated(project(x, up.matrix), gates, GATES[self.activation]), down.matrix)
            mixed = reductions.sum(outputs * shares.reshape(*ids.shape, 1), axis=1)
            return mixed if residual is None else mixed + residual
        return expert_mlp(
            x,
            ids,
            shares,
            gate.matrix,
            up.matrix,
            down.matrix,
            activation=self.activation,
            gate_bias=gate.bias,
            up_bias=up.bias,
            down_bias=down.bias,
            residual=residual,
            precision=gate.precision,
            cache=self.cache,
        )


class Experts:
    """Returns the residual plus a mixture of the experts that score best for rms_norm(x).

    With `shared`, a file can add an expert that every token uses, perhaps times the sigmoid of a gate.
    `grouped` is the Router's.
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
        grouped: bool = False,
    ) -> None:
        block, width = f"blk.{layer}", config.width
        self.norm = RMSNorm(config, weights, f"{block}.{norm}.weight")
        self.experts = ExpertMLPs(config, weights, layer, activation)
        self.router = Router(config, weights, layer, scoring, grouped)
        self.shared, self.shared_gate = None, None
        stated = "expert_shared_count" if grouped else "expert_shared_feed_forward_length"
        if shared and optional_size(config.settings, stated):
            self.shared = GatedLinears.load(weights, f"{block}.ffn_{{}}_shexp", width)
            if (name := f"{block}.ffn_gate_inp_shexp.weight") in weights:
                shape = (1, width) if weights.rows(name) else (width,)
                matrix = weights.floats(name, *shape).reshape(1, width)
                self.shared_gate = Linear({name.removesuffix(".weight"): 1}, (matrix,), None, "exact")

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        x, ids, shares = self.router.after(self.norm, x, batch)
        if self.shared:
            hidden = self.shared.hidden(x)
            if self.shared_gate is not None:
                hidden = gated(hidden, self.shared_gate(x), "sigmoid")
            residual = self.shared.down(hidden, residual=residual)
        return self.experts(x, ids, shares, residual)


def feed_forward(
    config: Config, weights: Weights, layer: int, *, norm: str = "ffn_norm", shared: bool = False
) -> Experts | GatedMLP:
    """Returns experts if the model has them, and otherwise one MLP."""
    if optional_size(config.settings, "expert_count"):
        return Experts(config, weights, layer, norm=norm, shared=shared)
    return GatedMLP(config, weights, layer, norm=norm)
