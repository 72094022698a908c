"""Plans of running sums and products."""

from dataclasses import replace
from math import prod

from cera_wgpu.formats.table import lookup
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.movement import Access
from cera_wgpu.kernels.reductions import Scan
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import filled, map_into, power_of_two, workgroup_size
from cera_wgpu.planning.reductions import Combining, combining, reduce_last_axis
from cera_wgpu.planning.views import View, addressing, collapsed, counter, pieces

GROUPS_A_CORE = 1  # with fewer, lines are cut into parts, which costs a second read
TINY_ROW = 32  # whose vectors are stored as fast without staging
SHORT_ROW = 128  # which takes one round, so that small workgroups spend less of it at barriers
FEWEST_ROUNDS, MOST_ROUNDS = 8, 2048  # of a thread. The upper bound keeps the error of an f32 sum small.


def scanned(plan: Builder, name: str, x: View, axis: int, type: str, initial: bool) -> View:
    """The running "sum" or "prod" along an axis, in f32 or i32. With `initial`, it starts with 0 or 1."""
    how, length = combining(name, type), x.shape[axis]
    out = plan.tensor(lookup(type), (*x.shape[:axis], length + initial, *x.shape[axis + 1 :]))
    if initial:
        filled(plan, out.slice(axis, 0, 1), how.neutral)
    order = (*(other for other in range(len(x.shape)) if other != axis), axis)
    views = {"x": x.permuted(*order), "out": out.slice(axis, initial, length + initial).permuted(*order)}
    views["place"] = counter(views["x"].shape, (0,) * (len(order) - 1) + (1,))
    for piece in pieces(collapsed(views, len(order) - 1)) if x.size else ():
        target = piece["out"]
        before = replace(target, offset=target.offset - target.strides[-1]).slice(-1, 0, 1)
        _scan_last_axis(plan, how, piece["x"], target, before if piece["place"].offset else None)
    return out


def _scan_last_axis(plan: Builder, how: Combining, x: View, out: View, before: View | None) -> None:
    """`before` has the value that each line goes on from."""
    *shape, k = x.shape
    count = prod(shape)
    rows = count == 1 or abs(out.strides[-1]) == 1
    threads = workgroup_size(plan, 64) if rows and TINY_ROW < k <= SHORT_ROW else workgroup_size(plan)
    wanted = GROUPS_A_CORE * plan.device.full_grid
    widest = 32 if count * 32 >= 16 * wanted * threads else threads
    lanes = min(power_of_two(ceil_div(k, 8)), widest) if rows else 1
    tiles = ceil_div(count, threads // lanes)
    rounds = ceil_div(k, 8 * lanes * ceil_div(wanted, tiles))
    part = 8 * lanes * min(max(rounds, FEWEST_ROUNDS), MOST_ROUNDS)
    parts, views = ceil_div(k, part), {"x": x, "out": out}
    if before or parts > 1:
        views["starts"] = starts = plan.tensor(out.format, (*shape, parts))
        if before:
            map_into(plan, "copy", starts.slice(-1, 0, 1), before)
        else:
            filled(plan, starts.slice(-1, 0, 1), how.neutral)
        if parts > 1:
            whole_parts = x.slice(-1, 0, (parts - 1) * part).split(len(shape), parts - 1)
            reduce_last_axis(plan, how, whole_parts, starts.slice(-1, 1, parts))
            views["starts"] = plan.tensor(out.format, starts.shape)
            _scan_last_axis(plan, how, starts, views["starts"], None)
    staged = out.strides[-1] == 1 and (k > TINY_ROW or not out.aligned)
    kernel = Scan(
        function=how.function,
        x=Access(x.format, "vector" if x.aligned else "scalars"),
        out=Access(out.format, "vector" if out.aligned and not staged else "scalars"),
        rank=len(shape),
        started="starts" in views,
        staged=staged,
        width=threads,
    )
    sizes = {"k": k, "count": count, "lanes": lanes, "tiles": tiles, "part": part, "parts": parts}
    steps = {"x_step": x.strides[-1], "out_step": out.strides[-1], "neutral": how.neutral}
    plan.launch(kernel, tiles * parts, views, sizes | steps | addressing(views, len(shape)), work=x.size)
