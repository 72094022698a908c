"""Plans of reductions along axes."""

from math import inf, nan, prod
from typing import NamedTuple

from cera_wgpu.formats.table import BOOL, F32, I32, Format, lookup
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.functions import Function, version
from cera_wgpu.kernels.movement import Access
from cera_wgpu.kernels.reductions import FoldAxis, ReduceAxis
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import filled, power_of_two, workgroup_size
from cera_wgpu.planning.views import View, Views, addressing, collapsed, counter, pieces

GROUPS_A_CORE = 32  # several waves of workgroups, so that the last one matters little
FEWEST_LOADS, MOST_LOADS = 32, 512  # of a thread. The upper bound keeps the error of an f32 sum small.
COLUMN_GROUPS_A_CORE = {1: 6, 4: 4}  # by a thread's columns. Their parts are many results to hand on.
FOLD_LOADS, FOLD_LANES = 16, 4  # a fold's lanes cost more to merge, so a row gets fewer


class Reduction(NamedTuple):
    combine: str  # a function of lib/functions.wgsl
    neutral: dict[str, int | float]  # for each type that it can be taken in
    averages: bool = False


class Combining(NamedTuple):
    """A reduction whose partial results are numbers like its elements."""

    function: Function
    neutral: float


REDUCTIONS = {
    "sum": Reduction("add", {"f32": 0.0, "i32": 0}),
    "mean": Reduction("add", {"f32": 0.0}, averages=True),
    "prod": Reduction("multiply", {"f32": 1.0, "i32": 1}),
    "max": Reduction("maximum", {"f32": -inf, "i32": -(2**31)}),
    "min": Reduction("minimum", {"f32": inf, "i32": 2**31 - 1}),
}

# The reductions of lib/fold_axis.wgsl: each one's format, and its value for no elements.
FOLDS: dict[str, tuple[Format, float]] = {
    "argmax": (I32, 0),
    "argmin": (I32, 0),
    "var": (F32, nan),
    "std": (F32, nan),
    "any": (BOOL, 0),
    "all": (BOOL, 1),
    "count_nonzero": (I32, 0),
}
STATE = Format("state", -1, 1, 16)
"""What a fold keeps of the elements that it has seen."""


def combining(name: str, type: str) -> Combining:
    return Combining(version(REDUCTIONS[name].combine, type), REDUCTIONS[name].neutral[type])


def reduced(plan: Builder, name: str, x: View, axes: tuple[int, ...], type: str = "f32") -> View:
    """x without these axes, computed in f32 or i32."""
    how, averages = combining(name, type), REDUCTIONS[name].averages
    divisor = prod(x.shape[axis] for axis in axes) if averages else 1
    return _reduced(plan, how, x, axes, lookup(type), nan if averages else how.neutral, divisor)


def folded(plan: Builder, name: str, x: View, axes: tuple[int, ...], correction: float = 0) -> View:
    """x without these axes, by one of FOLDS. argmax and argmin take one axis."""
    divisor = max(prod(x.shape[axis] for axis in axes) - correction, 0)
    return _reduced(plan, name, x, axes, *FOLDS[name], divisor)


def _partial(how: Combining | str) -> Format:
    return STATE if isinstance(how, str) else lookup(how.function.result)


def _reduced(
    plan: Builder,
    how: Combining | str,
    x: View,
    axes: tuple[int, ...],
    format: Format,
    empty: float,
    divisor: float,
) -> View:
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape, count = tuple(x.shape[axis] for axis in kept), prod(x.shape[axis] for axis in axes)
    if not x.size:
        return filled(plan, plan.tensor(format, shape), empty)
    x = x.permuted(*sorted(axes, key=lambda axis: -abs(x.strides[axis])), *kept)
    x = (
        collapsed({"x": x}, len(axes))["x"]
        if count > 1
        else x.strided((1, *shape), (0, *x.strides[len(axes) :]))
    )
    while left := len(x.shape) - len(shape):  # axes that strides cannot merge take a pass each
        axis = max(range(left), key=x.shape.__getitem__)
        x = x.permuted(*(other for other in range(len(x.shape)) if other != axis), axis)
        out = plan.tensor(format if left == 1 else _partial(how), x.shape[:-1])
        reduce_last_axis(plan, how, x, out, divisor if left == 1 else 1)
        x = out
    return x


def reduce_last_axis(
    plan: Builder, how: Combining | str, x: View, out: View, divisor: float = 1, resumes: bool = False
) -> None:
    if out.format is not _partial(how) and x.shape[-1] > 1 and x.cut():  # only a state can be resumed
        states = plan.tensor(STATE, out.shape)
        reduce_last_axis(plan, how, x, states)
        x = states.with_axis(-1)
    axes = len(out.shape)
    order = (*sorted(range(axes), key=lambda axis: -abs(x.strides[axis])), axes)  # x is read in its own order
    views = {"x": x.permuted(*order), "out": out.with_axis(-1, x.shape[-1]).permuted(*order)}
    views["place"] = counter(views["x"].shape, (0,) * axes + (1,))
    for piece in pieces(collapsed(views, axes)):
        first = piece.pop("place").offset
        _launch(plan, how, collapsed(piece, len(piece["x"].shape) - 1), divisor, first, first > 0 or resumes)


def _launch(
    plan: Builder, how: Combining | str, piece: Views, divisor: float, first: int, resumes: bool
) -> None:
    x = piece["x"]
    (*shape, k), (*strides, step) = x.shape, x.strides
    out, count = piece["out"].without_last_axis(), prod(shape)
    rows = not shape or (k > 1 and abs(step) < abs(strides[-1]))
    vector = x.format is not STATE and (x if rows else x.swapped(-1, -2)).aligned
    outputs, threads = 4 if vector and not rows else 1, workgroup_size(plan)
    loads = k if outputs == 4 else ceil_div(k, 4)  # of four elements
    if rows:  # short rows still get a few lanes, whose loads then fall in the same cache lines
        each, fewest = (FOLD_LOADS, FOLD_LANES) if isinstance(how, str) and x.format is not STATE else (4, 8)
        lanes = min(max(power_of_two(ceil_div(loads, each)), min(power_of_two(loads), fewest)), threads)
    else:
        lanes = min(power_of_two(ceil_div(loads, 4)), threads // min(power_of_two(shape[-1] // outputs), 32))
    tiles = ceil_div(count // outputs, threads // lanes)
    groups = (GROUPS_A_CORE if rows else COLUMN_GROUPS_A_CORE[outputs]) * plan.device.full_grid
    # A state is large to hand on.
    fewest_loads = FEWEST_LOADS * (2 if isinstance(how, str) and not rows else 1)
    each = (
        min(
            max(loads * tiles // (groups * lanes), MOST_LOADS if plan.device.cpu else fewest_loads),
            MOST_LOADS,
        )
        // 4
        * 4
    )
    part = each * lanes * 4 // outputs
    parts = ceil_div(k, part)
    access, unroll = Access(x.format, "vector" if vector else "scalars"), 4 if loads > 2 * lanes else 1
    parameters = {"k": k, "step": step, "count": count, "lanes": lanes, "tiles": tiles, "part": part}
    kernel: FoldAxis | ReduceAxis
    if isinstance(how, str):
        one_trip = rows and 4 * lanes < loads <= 8 * lanes
        kernel = FoldAxis(
            fold=how,
            x=None if x.format is STATE else access,
            last=parts == 1 and out.format is not STATE,
            rank=len(shape),
            rows=rows,
            unroll=1 if x.format is STATE else ceil_div(loads, lanes) if one_trip else unroll,
            width=threads,
        )
    else:
        kernel = ReduceAxis(
            function=how.function, x=access, rank=len(shape), rows=rows, unroll=unroll, width=threads
        )
    if parts == 1:
        target, ending = out.with_axis(-1), {"divisor": float(divisor), "resumes": int(resumes)}
    else:
        target, ending = plan.tensor(_partial(how), (count * parts,)), {"divisor": 1.0, "resumes": 0}
        target = (
            target.reshaped(*shape, parts)
            if rows or isinstance(how, str)
            else target.reshaped(parts, *shape).permuted(*range(1, len(shape) + 1), 0)
        )
    views = {"x": x, "out": target}
    plan.launch(
        kernel,
        tiles * parts,
        views,
        {
            **parameters,
            **ending,
            **addressing(views, len(shape)),
            **({"first": first} if isinstance(how, str) else {"neutral": how.neutral}),
            "out_step": target.strides[-1],
        },
        work=x.size,
    )
    if parts > 1:
        reduce_last_axis(plan, how, target, out, divisor, resumes)
