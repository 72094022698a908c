"""Plans of the operations along each row of a tensor."""

from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

from cera_wgpu.errors import LimitError
from cera_wgpu.formats.table import F32, I32
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.movement import Access
from cera_wgpu.kernels.rows import Argmax, Normalize, NormalizeParts, TopK
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import as_f32, filled, power_of_two, whole_rows, workgroup_size
from cera_wgpu.planning.views import View, Views, addressing, collapsed, pieces, split_at

LONGEST_ROW = 1 << 21  # of a normalization, whose workgroups each read the statistics of all of a row's parts
VECTORS = (1, 2, 3, 4, 6, 8, 12, 16)  # that a thread can hold. Each is a kernel of its own.


class Sharing(NamedTuple):
    """How workgroups share a long row, when each waits for the others' statistics."""

    lanes: int  # the threads that hold a part
    vectors: int
    polls: int = 256  # the looks at another part's statistics, before a workgroup works them out itself
    longer_than: int = 16384


SHARING = {"NVIDIA": Sharing(lanes=256, vectors=12)}
"""For the GPU families on which workgroups are known to run side by side."""


def _row_pieces(plan: Builder, x: View, out: View) -> list[Views]:
    """Pieces of whole rows, with their other axes merged where strides allow."""
    views = collapsed({"x": whole_rows(plan, x), "out": out}, len(x.shape) - 1)
    return [collapsed(piece, len(piece["x"].shape) - 1) for piece in pieces(views)]


def rms_norm(plan: Builder, x: View, weight: View, eps: float) -> View:
    return normalize(plan, "rms_norm", x, weight, None, eps)


def normalize(
    plan: Builder,
    function: str,
    x: View,
    weight: View | None = None,
    bias: View | None = None,
    eps: float = 0.0,
) -> View:
    """softmax, log_softmax, layer_norm or rms_norm along the last axis."""
    out, k = plan.tensor(F32, x.shape), x.shape[-1]
    if k > LONGEST_ROW:
        raise LimitError(f"a row of {k} values is longer than the {LONGEST_ROW} that this operation takes")
    if not out.size:
        return out
    whole_rows(plan, out)  # refuses a row that exceeds a binding
    addends = {name: whole_rows(plan, view) for name, view in (("weight", weight), ("bias", bias)) if view}
    sharing = _sharing(plan, function, k, out.size // k)
    lanes, vectors = (sharing.lanes, sharing.vectors) if sharing else _lanes(plan, k)
    parts = ceil_div(k, 4 * lanes * vectors)
    for piece in _row_pieces(plan, x, out):
        views, rank, rows = piece | addends, len(piece["x"].shape) - 1, piece["x"].size // k
        access = {
            name: Access(view.format, "vector" if view.aligned and piece["x"].aligned else "scalars")
            for name, view in views.items()
        }
        kind = partial(NormalizeParts, subgroup=plan.device.subgroup_sizes[0]) if sharing else Normalize
        kernel = kind(
            function=function,
            stage="whole",
            out=access.pop("out"),
            operands=tuple(access.items()),
            rank=rank,
            lanes=lanes,
            vectors=vectors,
            width=lanes if sharing else max(lanes, workgroup_size(plan)),
        )
        parameters = {"k": k, "rows": rows, "parts": parts, "eps": eps, **addressing(piece, rank)}
        parameters |= addressing(addends, 0) | {
            f"{name}_step": view.strides[-1] for name, view in views.items()
        }
        if sharing:
            unset = filled(plan, plan.tensor(I32, (2 * rows * parts,)), -1)
            parameters["polls"] = sharing.polls
            plan.launch(kernel, rows * parts, views | {"statistics": unset}, parameters, work=rows * k)
            continue
        if parts == 1:
            plan.launch(kernel, ceil_div(rows * lanes, kernel.threads), views, parameters, work=rows * k)
            continue
        bindings: dict[str, View | int] = {**views, "statistics": plan.scratch(8 * rows * parts)}
        for stage in (
            replace(kernel, stage="measure", operands=kernel.operands[:1]),
            replace(kernel, stage="apply"),
        ):
            plan.launch(stage, rows * parts, bindings, parameters, work=rows * k)
    return out


def _sharing(plan: Builder, function: str, k: int, rows: int) -> Sharing | None:
    """It pays when the rows outgrow the cache, and needs all the parts of one to run at the same time."""
    device, sharing = plan.device, SHARING.get(plan.device.family)
    if not sharing or not device.subgroups or function == "rms_norm" or k <= sharing.longer_than:
        return None
    parts = ceil_div(k, 4 * sharing.lanes * sharing.vectors)
    fits = parts <= min(sharing.lanes, device.cores) and sharing.lanes <= device.threads
    return sharing if fits and rows * parts > device.cores else None


def _lanes(plan: Builder, k: int) -> tuple[int, int]:
    """The threads that share a row of k elements, or each part of it, and the vectors that each holds."""
    needed, usual = ceil_div(k, 4), workgroup_size(plan)
    widest, most = workgroup_size(plan, 512), 4 if plan.device.cpu else VECTORS[-1]
    if needed > widest * most:
        return usual, 4
    lanes = min(max(power_of_two(ceil_div(needed, 4)), min(power_of_two(needed), 8)), usual)
    lanes = widest if needed > 8 * lanes else lanes
    return lanes, next(count for count in VECTORS if count * lanes >= needed)


def top_k(plan: Builder, x: View, k: int) -> View:
    """The places of each row's k largest values, the largest first, and the earlier first among equals."""
    out = plan.tensor(I32, (*x.shape[:-1], k))
    waiting = _row_pieces(plan, x, out.without_last_axis().with_axis(-1, x.shape[-1])) if out.size else []
    while waiting:
        piece = waiting.pop()
        shape = piece["x"].shape
        if 8 * prod(shape) <= plan.device.binding_bytes:
            _merge_sort(plan, piece["x"], piece["out"], k)
        else:
            axis = next(axis for axis, size in enumerate(shape[:-1]) if size > 1)
            waiting += split_at(piece, axis, shape[axis] // 2)
    return out


def _merge_sort(plan: Builder, x: View, out: View, k: int) -> None:
    rank, length, rows = len(x.shape) - 1, x.shape[-1], x.size // x.shape[-1]
    source, listed, first = x.slot, 1, True
    while True:
        ways = min(64 if first else 8, ceil_div(length, listed))
        kept = min(listed * ways, k)
        full, rest = divmod(length, listed * ways)
        left, last = full * kept + min(rest, kept), listed * ways >= length
        target = out.slot if last else plan.scratch(8 * rows * left)
        kernel = TopK(
            x=Access(x.format, "repeated") if first else None, last=last, rank=rank * (first or last)
        )
        parameters = {"length": length, "list": listed, "ways": ways, "kept": kept, "out_length": left}
        parameters |= addressing({"x": x, "out": out}, rank) | {"x_step": x.strides[-1]}
        plan.launch_each(kernel, rows * length, {"x": source, "out": target}, parameters)
        if last:
            return
        source, length, listed, first = target, left, kept, False


def argmax(plan: Builder, x: View) -> View:
    out = plan.tensor(I32, x.shape[:-1])
    if not x.size:
        return out
    shape = out.size, x.shape[-1]
    rows = whole_rows(plan, as_f32(plan, x, any_base=True).reshaped(*shape))
    for piece in pieces({"x": rows, "out": out.reshaped(out.size, 1).broadcast(shape)}):
        source, base, (count, k) = piece["x"].slot, piece["x"].base, piece["x"].shape
        while True:
            parts = ceil_div(k, Argmax.each * Argmax(True, True).threads)
            kernel = Argmax(first=k == x.shape[-1], last=parts == 1)
            target = piece["out"].slot if kernel.last else plan.scratch(8 * count * parts)
            places = {"k": k, "pieces": parts, "x_base": base, "out_base": piece["out"].base * kernel.last}
            plan.launch(kernel, count * parts, {"x": source, "out": target}, places)
            if kernel.last:
                break
            source, base, k = target, 0, parts
    return out
