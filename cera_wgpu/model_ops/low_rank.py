"""Matmuls with LoRA adapters, where each token has its own adapter or none.

One dispatch shrinks x to x @ A.T. For few tokens the matmul's epilogue multiplies that by B.T, so an adapter
costs no other dispatch. For more, a second one does, and the matmul adds its result as a bias. For a
single token, the matmul can do both itself: see planning/adapted_gemv.py.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

from cera_wgpu.errors import LimitError
from cera_wgpu.formats.table import F32, I32, Format
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.low_rank import Expand, Shrink
from cera_wgpu.kernels.operands import LowRank
from cera_wgpu.model_ops.buffers import in_one_binding, mutable, overwrite
from cera_wgpu.ops import checks
from cera_wgpu.ops.launch import launch
from cera_wgpu.ops.linear import plan_linear
from cera_wgpu.ops.swiglu import fusable
from cera_wgpu.planning import adapted_gemv
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import as_f32, filled, map_into, power_of_two, workgroup_size
from cera_wgpu.planning.matmul import Options, multiply, spread
from cera_wgpu.planning.rounding import Norm
from cera_wgpu.planning.rows import rms_norm
from cera_wgpu.planning.views import View, Views, addressing, named_strides
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Tensor

RANK_STEP = 8  # ranks are padded to a multiple of this
FUSED_ROWS = 8  # the most for which the epilogue expands, or twice that with the short_matrix kernel
FUSED_REGISTERS = 96  # that a thread then needs
MAILBOX_WORDS = 1 << 15  # that one dispatch clears


class Factors(NamedTuple):
    """The adapters of one matmul, in f32 or bf16. B includes the scale. Shorter ranks are padded with 0."""

    a: Tensor  # (adapters, rank, K rounded up to a multiple of 4)
    b: Tensor  # (adapters, N, rank)
    ranks: tuple[int, ...]  # the rank, or its parts for the gate and for up


class Selection:
    """The adapter of each row of a step, or -1, in a buffer that recorded steps read.

    While it is not `active`, no row has one, and a step is that of a model without adapters.
    """

    def __init__(self, always: bool) -> None:
        self.always, self.active = always, True
        self.used = False  # by any block
        self.first = 0  # the row of the table at which the next matmul's rows start
        self._written = array("i")
        self._in_step = False
        self._spare: Tensor | None = None  # the words that the step's mailboxes have not taken

    def allocate(self, device: Device, rows: int) -> None:
        if self.used:
            self._table, self._written = mutable(device, I32, rows), array("i", [self.always - 1] * rows)
            overwrite(self._table, memoryview(self._written))

    @property
    def rows(self) -> Tensor:
        return self._table[self.first :] if self.first else self._table

    @contextmanager
    def step(self) -> Iterator[None]:
        """Within it, `mailbox` hands out parts of one Tensor, which must not outlive the step's scratch."""
        self._in_step = True
        try:
            yield
        finally:
            self._in_step, self._spare = False, None

    def mailbox(self, x: Tensor, words: int) -> Tensor | None:
        """Returns words that nothing has used, if a matmul of x can have a use for them."""
        if not self._in_step or len(x) > 1 or x.device.profile.family not in adapted_gemv.POLLS:
            return None
        if self._spare is None or len(self._spare) < words:
            self._spare = mailbox(x.device, max(words, MAILBOX_WORDS))
        taken, self._spare = self._spare[:words], self._spare[words:]
        return taken

    def describe(self, adapters: Iterable[int]) -> None:
        """Names the adapters of the first rows. Later rows keep theirs."""
        if self.used and not self.always:
            wanted = array("i", adapters)
            self.active = max(wanted, default=-1) >= 0
            if self.active and wanted != self._written:
                self._written = array("i")
                overwrite(self._table, memoryview(wanted))
                self._written = wanted


class Adapters(NamedTuple):
    """A network's adapters on one device. The head's rows are final states, and the others' are tokens."""

    names: tuple[str, ...]
    tokens: Selection
    head: Selection


def mailbox(device: Device, words: int) -> Tensor:
    """Returns words through which the workgroups of one call can pass sums."""
    result: Tensor = launch(_plan_mailbox, (), words, device=device)
    return result


def shrink(x: Tensor, a: Tensor, adapters: Tensor) -> Tensor:
    """Returns a row for each of x: four times its adapter's number, and then x @ A.T.

    `adapters` has each row's number, or -1.
    """
    result: Tensor = launch(_plan_shrink, (x, a, adapters))
    return result


def expand(
    shrunk: Tensor, b: Tensor, ranks: tuple[int, ...], bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Returns shrunk @ B.T + bias. With two ranks it returns the gate's and up's, which take no bias."""
    results = launch(_plan_expand, (shrunk, b, bias), ranks)
    return results if isinstance(results, tuple) else (results,)


def adapted_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    factors: Factors,
    adapters: Tensor,
    *,
    norm: Tensor | None = None,
    eps: float = 0,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    mailbox: Tensor | None = None,
    precision: str,
) -> Tensor:
    """Returns act(n @ W.T + n @ A.T @ B.T + bias) + residual, where n is rms_norm(x), or x without `norm`.

    The results of several `weights` lie side by side. With two ranks they are a gate and up, and the result
    is act(gate) * up. A `mailbox`, with the ranks of each weight, can save a single token a dispatch.
    """
    operands = x, norm, factors.a, factors.b, adapters, mailbox, bias, residual, *weights
    options = factors.ranks, activation, eps, checks.is_fast(precision)
    result: Tensor = launch(_plan_linear, operands, *options)
    return result


def _whole(stack: View) -> View:
    if stack.cut():
        raise LimitError(
            f"the {stack.shape[0]} adapters of one matrix exceed one binding of the device; load fewer"
        )
    return stack


def _plan_mailbox(plan: Builder, words: int) -> View:
    return filled(plan, plan.tensor(I32, (words,)), -1)


def shrink_for(plan: Builder, m: int, rank: int, k: int, format: Format, several: bool, norm: bool) -> Shrink:
    """With few tokens, a workgroup takes few rows of A, and its threads have all their loads in flight."""
    cpu = plan.device.cpu
    ranks = 4 if cpu else min(power_of_two(ceil_div(2 * m * rank, 3 * plan.device.full_grid)), RANK_STEP)
    width, loads = workgroup_size(plan, min(1024 // ranks, 512)), 32 // format.block_bytes
    unroll = 1 if cpu else min(power_of_two(ceil_div(k, 4 * width)), loads // ranks, 4 if norm else 8)
    return Shrink(
        format=format, several=several, norm=norm, aligned=k % 4 == 0, ranks=ranks, unroll=unroll, width=width
    )


def _plan_shrink(
    plan: Builder, x: View, a: View, adapters: View, norm: View | None = None, eps: float = 0
) -> View:
    (m, k), (count, rank, _) = x.shape, a.shape
    out = in_one_binding(plan.tensor(F32, (m, 4 + rank)))
    kernel = shrink_for(plan, m, rank, k, a.format, several=count > 1, norm=norm is not None)
    bindings = {"x": in_one_binding(as_f32(plan, x)), "a": _whole(a), "adapters": adapters, "out": out}
    bindings |= {"norm": as_f32(plan, norm)} if norm else {}
    parameters = {"m": m, "k": k, "rank": rank, "first_token": adapters.base, "eps": float(eps)}
    plan.launch(kernel, m * rank // kernel.ranks, bindings, parameters, work=16 * m * rank * k)
    return out


def _terms(shrunk: View, b: View, ranks: tuple[int, ...]) -> tuple[LowRank, Views, dict[str, int | float]]:
    """Returns what low_rank.wgsl needs. The views give each output the start of its row of each operand."""
    shape = shrunk.shape[0], b.shape[1]
    views = {
        "shrunk": shrunk.strided(shape, (shrunk.strides[0], 0)),
        "expansion": _whole(b).strided(shape, (0, b.strides[1])),
    }
    return LowRank(b.format, ranks, b.shape[0] > 1), views, {"adapter_stride": b.strides[0]}


def _plan_expand(
    plan: Builder, shrunk: View, b: View, bias: View | None, ranks: tuple[int, ...]
) -> tuple[View, ...]:
    low_rank, views, parameters = _terms(shrunk, b, ranks)
    parameters |= addressing(views, 0) | named_strides(views, "mn")
    m, n = views["shrunk"].shape
    outputs = {name: in_one_binding(plan.tensor(F32, (m, n))) for name, _ in zip(("out", "up_out"), ranks)}
    views |= outputs | ({"bias": as_f32(plan, bias)} if bias else {})
    plan.launch_each(Expand(low_rank=low_rank, biased=bias is not None), m * n, views, parameters | {"n": n})
    return tuple(outputs.values())


def _plan_linear(
    plan: Builder,
    x: View,
    norm: View | None,
    a: View,
    b: View,
    adapters: View,
    mailbox: View | None,
    bias: View | None,
    residual: View | None,
    *rest: Any,
) -> View:
    *weights, ranks, activation, eps, fast = rest
    out = plan.tensor(F32, (x.shape[0], b.shape[1]))
    addends = {"bias": bias, "residual": residual}
    given = {name: view.broadcast(out.shape) for name, view in addends.items() if view}
    apart = bool(ranks[1:]) and not fusable(plan, *weights)

    def matmuls(added: Views, **more: Any) -> None:
        options = Options(activation, fast, Norm(norm, eps) if norm else None, **more)
        if ranks[1:]:
            multiply(plan, spread(plan, out, x, weights, **added), options)
            return
        for w, end in zip(weights, accumulate(w.shape[0] for w in weights)):
            columns = -1, end - w.shape[0], end
            own = {name: view.slice(*columns) for name, view in added.items()}
            multiply(plan, spread(plan, out.slice(*columns), x, [w], **own), options)

    if mailbox and not apart:
        before = len(plan.launches)
        matmuls(given)
        gemvs, plan.launches = plan.launches[before:], plan.launches[:before]
        views = {"a": _whole(a), "expansion": _whole(b), "adapters": adapters, "mailbox": mailbox}
        low_rank = LowRank(b.format, ranks, b.shape[0] > 1)
        if launches := adapted_gemv.adapted(plan, gemvs, len(weights) // len(ranks), low_rank, views):
            plan.launches += launches
            return out
    shrunk = _plan_shrink(plan, x, a, adapters, norm, eps)
    if apart:
        x, biases = rms_norm(plan, x, norm, eps) if norm else x, _plan_expand(plan, shrunk, b, None, ranks)
        gate, up = (
            plan_linear(plan, x, w, term, None, act, fast)
            for w, term, act in zip(weights, biases, (activation, None))
        )
        return map_into(plan, "multiply", out, gate, up)
    has_room = plan.device.core_registers >= FUSED_REGISTERS * plan.device.decoding_threads
    if x.shape[0] <= FUSED_ROWS * (2 if plan.device.lockstep and plan.device.matrix else 1) and has_room:
        low_rank, terms, parameters = _terms(shrunk, b, ranks)
        matmuls(terms | given, parameters=parameters, low_rank=low_rank)
    else:
        matmuls(given | dict(zip(("bias", "up_bias"), _plan_expand(plan, shrunk, b, bias, ranks))))
    return out
