"""A feed-forward block of experts: choosing them for each token, and running them, all on the GPU."""

from dataclasses import replace
from typing import Any

from cera_wgpu.errors import FormatError, LimitError, ShapeError
from cera_wgpu.formats.table import F32, I32
from cera_wgpu.kernels.experts import MixExperts, Route
from cera_wgpu.kernels.operands import Epilogue
from cera_wgpu.model_ops.batch import Batch
from cera_wgpu.model_ops.expert_cache import ExpertCache
from cera_wgpu.ops import checks
from cera_wgpu.ops.expert_linear import biases_of, check_experts, expert_ids
from cera_wgpu.ops.launch import launch
from cera_wgpu.ops.swiglu import fusable
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import as_f32, map_into, power_of_two, whole_rows
from cera_wgpu.planning.experts import Routing, in_rows, multiply_experts, token_ranges
from cera_wgpu.planning.matmul import Options
from cera_wgpu.planning.mixing_gemv import multiply_and_mix
from cera_wgpu.planning.views import View, Views, addressing, named_strides
from cera_wgpu.tensor import Operand, Tensor

GATES = ("silu", "gelu", "swiglu_oai")
MOST_EXPERTS = 1024  # that a token chooses among


def route(
    logits: Operand,
    k: int,
    *,
    scoring: str = "softmax",
    normalize: bool,
    selection_bias: "Operand | None" = None,
    scale: float = 1.0,
    groups: tuple[int, int] = (1, 1),
    batch: Batch | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the ids and the weights of each token's k best experts, both (M, k), the best first.

    An expert's score is the softmax or the sigmoid of `logits` (M, E). `selection_bias` (E,) is added to the
    scores only to choose. The weights are the chosen scores, over their sum with `normalize`, times `scale`.

    With a bias, `groups` of (g, n) cuts the experts into g equal runs, and chooses only within the n whose
    two best biased scores have the largest sums.

    The rows that only pad a `batch` get ids of -1, and any weights.
    """
    if scoring not in ("softmax", "sigmoid"):
        raise FormatError(f"unknown scoring {scoring!r}; it is 'softmax' or 'sigmoid'")
    options = k, scoring, bool(normalize), scale, groups
    table = batch.table if batch and batch.may_pad else None
    result: tuple[Tensor, Tensor] = launch(_plan_route, (logits, selection_bias, table), *options)
    return result


def expert_mlp(
    x: Operand,
    ids: Operand,
    weights: Operand,
    gate: "Operand | None",
    up: Operand,
    down: Operand,
    *,
    activation: str = "silu",
    gate_bias: "Operand | None" = None,
    up_bias: "Operand | None" = None,
    down_bias: "Operand | None" = None,
    residual: "Operand | None" = None,
    precision: str = "exact",
    cache: ExpertCache | None = None,
) -> Tensor:
    """Returns residual plus the sum over j of weights[m, j] times expert ids[m, j]'s gated MLP of x[m].

    x has shape (M, K), gate and up (E, F, K), down (E, N, F), and each bias a row for each expert.
    "swiglu_oai" is gpt-oss's g * sigmoid(1.702 g) * (u + 1), with g at most 7 and u within ±7.
    Without a gate, the activation is "relu_squared", of up.
    A token with an id out of range, as padding has, gets any result.
    A `cache` must be that of gate, up, down and the three biases, in this order.
    """
    if activation not in (("relu_squared",) if gate is None else GATES):
        raise FormatError(f"unknown activation {activation!r}; a gate takes {', '.join(GATES)}")
    chosen = expert_ids(ids, up if gate is None else gate, x, weights, up, down)
    stacks = gate, up, down, gate_bias, up_bias, down_bias
    places, copies = (cache.admit(chosen), cache.copies) if cache else (chosen, ())
    result: Tensor = launch(
        _plan_mlp, (x, places, weights, residual, *stacks, *copies), activation, checks.is_fast(precision)
    )
    return result


def _plan_route(
    plan: Builder,
    logits: View,
    bias: View | None,
    batch: View | None,
    k: int,
    scoring: str,
    normalize: bool,
    scale: float,
    groups: tuple[int, int],
) -> tuple[View, View]:
    checks.floats(logits=logits)
    if len(logits.shape) != 2 or not 1 <= k <= logits.shape[1]:
        raise ShapeError(f"cannot choose {k} experts from logits of shape {logits.shape}")
    tokens, experts = logits.shape
    if experts > MOST_EXPERTS:
        raise LimitError(f"a token can choose among at most {MOST_EXPERTS} experts, got {experts}")
    bias = checks.addend("selection_bias", bias, (experts,))
    biases = {"bias": as_f32(plan, bias, any_base=True)} if bias else {}
    ids, weights = plan.tensor(I32, (tokens, k)), plan.tensor(F32, (tokens, k))
    views = {"ids": ids, "weights": weights, "logits": in_rows(plan, as_f32(plan, logits, any_base=True))}
    ranges = list(token_ranges(plan, list(views.values()), 1))
    tables = {"batch": batch} if batch and len(ranges) == 1 else {}
    capacity = max(power_of_two(experts), 128)
    kernel = Route(
        scoring=scoring,
        normalize=normalize,
        biased=bool(biases),
        capacity=capacity,
        scaled=scale != 1,
        grouped=groups[0] > 1,
        padded=bool(tables),
    )
    sizes = {
        "experts": experts,
        "choices": k,
        "scale": float(scale),
        "runs": groups[0],
        "kept_runs": groups[1],
    }
    for start, stop in ranges:
        part = {name: view.slice(0, start, stop) for name, view in views.items()} | biases
        plan.launch(kernel, stop - start, part | tables, addressing(part, 0) | sizes)
    return ids, weights


def _plan_mlp(plan: Builder, x: View, ids: View, weights: View, residual: View | None, *rest: Any) -> View:
    gate, up, down, gate_bias, up_bias, down_bias, *copies, activation, fast = rest
    cached = {stack.slots: copy for stack, copy in zip(rest, copies) if copy}
    checks.floats(x=x, weights=weights)
    if len(x.shape) != 2 or len(ids.shape) != 2 or weights.shape != ids.shape or ids.shape[0] != x.shape[0]:
        shapes = f"{x.shape}, {ids.shape} and {weights.shape}"
        raise ShapeError(f"x needs shape (M, K), and ids and weights (M, k), got {shapes}")
    check_experts((None, None, x.shape[1]), **({"gate": gate} if gate else {}), up=up)
    experts, width, k = (gate or up).shape
    check_experts((experts, None, width), down=down)
    if not ids.shape[1]:
        raise ShapeError(f"each token needs one expert or more, got ids of shape {ids.shape}")
    n = down.shape[1]
    inner = biases_of(gate, bias=gate_bias, up_bias=up_bias) if gate else biases_of(up, bias=up_bias)
    outer = biases_of(down, bias=down_bias)
    out = plan.tensor(F32, (x.shape[0], n))
    views = {"ids": in_rows(plan, ids), "x": in_rows(plan, x), "out": out}
    views["weights"] = in_rows(plan, as_f32(plan, weights, any_base=True))
    if addend := checks.addend("residual", residual, out.shape):
        views["residual"] = whole_rows(plan, addend)
    for start, stop in token_ranges(plan, list(views.values()), max(k, width, n)):
        part = {name: view.slice(0, start, stop) for name, view in views.items()}
        routing = Routing(part["ids"], experts, cached, skips=True)
        hidden = _gated(plan, part["x"], routing, gate, up, inner, Options(activation, fast))
        if not outer and multiply_and_mix(plan, part, hidden, routing, down, fast):
            continue
        results = plan.tensor(F32, (*routing.ids.shape, n))
        multiply_experts(plan, results, hidden, routing, {"w": down}, outer, Options(fast=fast))
        _mix(plan, part | {"y": results})
    return out


def _gated(
    plan: Builder, x: View, routing: Routing, gate: View | None, up: View, biases: Views, options: Options
) -> View:
    """act(gate(x)) * up(x) for each pair, in one kernel if the formats allow. Without a gate, act(up(x))."""
    shape = (*routing.ids.shape, (gate or up).shape[1])
    out = plan.tensor(F32, shape)
    if not gate:
        multiply_experts(plan, out, x, routing, {"w": up}, biases, options)
        return out
    if fusable(plan, gate, up):
        multiply_experts(plan, out, x, routing, {"w": gate, "up": up}, biases, options)
        return out
    activations = ("oai_gate", "oai_up") if options.activation == "swiglu_oai" else (options.activation, None)
    factors = plan.tensor(F32, shape), plan.tensor(F32, shape)
    for factor, w, name, activation in zip(factors, (gate, up), ("bias", "up_bias"), activations):
        bias = {"bias": biases[name]} if name in biases else {}
        multiply_experts(plan, factor, x, routing, {"w": w}, bias, replace(options, activation=activation))
    return map_into(plan, "multiply", out, *factors)


def _mix(plan: Builder, views: Views) -> None:
    out, residual = views["out"], views.get("residual")
    kernel = MixExperts(epilogue=Epilogue(residual=residual.format if residual else None))
    parameters = addressing(views, 0) | {"n": out.shape[1], "choices": views["ids"].shape[1]}
    parameters |= named_strides({name: views[name] for name in ("out", "residual") if name in views}, "mn")
    plan.launch_each(kernel, out.size, views, parameters)
