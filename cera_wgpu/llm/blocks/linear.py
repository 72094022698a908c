"""Projections. Every matrix that multiplies a model's states is held by a Linear, and is applied here."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import NamedTuple

from cera_wgpu.llm.blocks.low_rank import LowRank
from cera_wgpu.llm.blocks.norms import RMSNorm
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.fused import gated_mlp, normed_gated, normed_projections
from cera_wgpu.model_ops.joins import gated
from cera_wgpu.model_ops.low_rank import adapted_linear
from cera_wgpu.nn.norm import normed_linear
from cera_wgpu.ops.copies import concat
from cera_wgpu.ops.linear import linear
from cera_wgpu.ops.swiglu import swiglu
from cera_wgpu.tensor import Tensor

GATES = {"silu": "silu", "gelu": "gelu_tanh"}  # an MLP's activations, by the names that `gated` has for them


class Linear(NamedTuple):
    """Returns activation(x @ w.T + bias) + residual. `after` also applies a norm in the same kernel.

    It can hold several projections of one input, such as Q, K and V, whose results lie side by side.
    """

    rows: Mapping[str, int]  # each projection's GGUF name, without ".weight", and its number of outputs
    matrices: tuple[Tensor, ...]  # neighbours of one format are one matrix
    bias: Tensor | None
    precision: str
    scales: tuple[float, ...] = ()  # NVFP4's factor for each matrix, if any is not 1
    low_rank: LowRank | None = None  # a gate's also has up's adapters

    @classmethod
    def load(cls, weights: Weights, name: str, *shape: int, bias: bool | None = False) -> "Linear":
        """Loads one projection, or a stack of experts'. With `bias=None`, it has one if the file does."""
        matrix = weights.matrix(f"{name}.weight", *shape)
        biased = f"{name}.bias" in weights if bias is None else bias
        added = weights.floats(f"{name}.bias", *shape[:-1]) if biased else None
        return cls(
            {name: shape[-2]},
            (matrix,),
            added,
            weights.precision,
            () if shape[2:] else _scales(weights, name),
            None if shape[2:] else LowRank.load(weights, {name: shape[0]}, shape[1]),
        )

    @classmethod
    def joined(cls, weights: Weights, rows: Mapping[str, int], columns: int, bias: bool = False) -> "Linear":
        """Loads several projections of one input."""
        names = {f"{name}.weight": count for name, count in rows.items()}
        if scales := _scales(weights, *rows):
            matrices = tuple(weights.matrix(name, count, columns) for name, count in names.items())
        else:
            matrices = weights.stacked(names, columns)
        added = weights.joined({f"{name}.bias": count for name, count in rows.items()}) if bias else None
        return cls(rows, matrices, added, weights.precision, scales, LowRank.load(weights, rows, columns))

    @property
    def matrix(self) -> Tensor:
        (only,) = self.matrices
        return only

    def exact(self) -> "Linear":
        """Returns it in exact precision, for scores in which a small error can change a choice."""
        return self._replace(precision="exact")

    def with_bias(self, bias: Tensor) -> "Linear":
        """Returns it with a bias that includes what its adapters add."""
        return self._replace(bias=bias, low_rank=None)

    @property
    def adapters(self) -> LowRank | None:
        """Its adapters, if any token of this step has one."""
        return self.low_rank if self.low_rank and self.low_rank.selection.active else None

    def adapted(
        self,
        x: Tensor,
        norm: RMSNorm | None,
        matrices: tuple[Tensor, ...],
        activation: str | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        assert self.low_rank
        factors, selection = self.low_rank
        return adapted_linear(
            x,
            matrices,
            factors,
            selection.rows,
            norm=norm.weight if norm else None,
            eps=norm.eps if norm else 0,
            bias=self.bias,
            activation=activation,
            residual=residual,
            mailbox=selection.mailbox(x, len(matrices) * sum(factors.ranks)),
            precision=self.precision,
        )

    def __call__(self, x: Tensor, *, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        if low_rank := self.adapters:
            if self.scales:
                return self.with_bias(*low_rank.added(x, self.bias))(
                    x, activation=activation, residual=residual
                )
            return self.adapted(x, None, self.matrices, activation, residual)
        parts, start = [], 0
        for w, scale in zip_longest(self.matrices, self.scales):
            bias = (
                self.bias
                if self.bias is None or not self.matrices[1:]
                else self.bias[..., start : start + len(w)]
            )
            scaled = x if scale is None else x * scale
            parts.append(
                linear(scaled, w, bias, activation=activation, residual=residual, precision=self.precision)
            )
            start += len(w)
        return parts[0] if len(parts) == 1 else concat(parts, -1)

    def after(self, norm: RMSNorm, x: Tensor) -> Tensor:
        """Returns self(norm(x))."""
        if self.scales:
            return self(norm(x))
        if self.adapters:
            return self.adapted(x, norm, self.matrices)
        if len(self.matrices) == 1:
            return normed_linear(
                x, norm.weight, self.matrix, self.bias, eps=norm.eps, precision=self.precision
            )
        return normed_projections(
            x, norm.weight, self.matrices, self.bias, eps=norm.eps, precision=self.precision
        )


def _scales(weights: Weights, *names: str) -> tuple[float, ...]:
    scales = tuple(float(weights.scales(name)[0]) for name in names)
    return () if set(scales) == {1} else scales


class GatedLinears(NamedTuple):
    """The three projections of a gated MLP, which share kernels: down(activation(gate(x)) * up(x))."""

    gate: Linear
    up: Linear
    down: Linear

    @classmethod
    def load(cls, weights: Weights, name: str, width: int, *experts: int) -> "GatedLinears":
        """Their names fill in the braces of `name`. Only experts can have biases."""
        gate, up, down, fused = map(name.format, ("gate", "up", "down", "gate_up"))
        if f"{fused}.weight" in weights:
            halves = dict.fromkeys((f"{gate}.weight", f"{up}.weight"), weights.rows(f"{fused}.weight") // 2)
            weights.unfuse(f"{fused}.weight", halves, width, *experts)
        hidden, bias = weights.rows(f"{gate}.weight"), None if experts else False
        low_rank = LowRank.load(weights, {gate: hidden, up: hidden}, width, gated=True)
        return cls(
            Linear.load(weights, gate, *experts, hidden, width, bias=bias)._replace(low_rank=low_rank),
            Linear.load(weights, up, *experts, hidden, width, bias=bias),
            Linear.load(weights, down, *experts, width, hidden, bias=bias),
        )

    def hidden(self, x: Tensor) -> Tensor:
        """Returns silu(gate(x)) * up(x)."""
        if self.gate.scales or self.up.scales:
            return self._one_by_one(x, "silu")
        if self.gate.adapters:
            return self.gate.adapted(x, None, (self.gate.matrix, self.up.matrix), "silu")
        return swiglu(x, self.gate.matrix, self.up.matrix, precision=self.gate.precision)

    def _one_by_one(self, x: Tensor, activation: str) -> Tensor:
        gate, up = self.gate, self.up
        if low_rank := gate.adapters:
            gate, up = map(Linear.with_bias, (gate, up), low_rank.added(x))
        return gated(up(x), gate(x), GATES[activation])

    def after(self, norm: RMSNorm, x: Tensor, activation: str, residual: Tensor | None) -> Tensor:
        """Returns the whole MLP of norm(x), plus the residual."""
        if self.gate.scales or self.up.scales or self.down.scales:
            return self.down(self._one_by_one(norm(x), activation), residual=residual)
        pair = self.gate.matrix, self.up.matrix
        if self.gate.adapters:
            return self.down(self.gate.adapted(x, norm, pair, activation), residual=residual)
        if self.down.adapters:
            hidden = normed_gated(
                x, norm.weight, *pair, activation=activation, eps=norm.eps, precision=self.gate.precision
            )
            return self.down(hidden, residual=residual)
        return gated_mlp(
            x,
            norm.weight,
            *(part.matrix for part in self),
            activation=activation,
            residual=residual,
            eps=norm.eps,
            precision=self.gate.precision,
        )
