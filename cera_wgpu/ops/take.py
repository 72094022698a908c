"""Looking up rows and elements by their indices."""

from math import prod
from typing import Any, SupportsIndex

from numpy.typing import NDArray

from cera_wgpu.errors import ShapeError
from cera_wgpu.formats import host
from cera_wgpu.formats.indexing import axis_of
from cera_wgpu.formats.table import BOOL, F32, I32
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.movement import Access, Gather, Take
from cera_wgpu.ops import checks
from cera_wgpu.ops.arguments import check_exact, indices_in, operand_for
from cera_wgpu.ops.launch import device_of, launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import as_f32, contiguous, whole_rows
from cera_wgpu.planning.views import View, addressing, collapsed, counter, pieces
from cera_wgpu.tensor import Operand, Tensor

MISSING = {F32: 0x7FC00000, I32: 0x80000000, BOOL: 0}  # the bits of NaN, the lowest i32 and False


def take(w: Operand, indices: Operand, axis: SupportsIndex | None = None) -> Tensor:
    """Returns rows of a matrix, as f32, or as bool if the matrix is.

    An index out of range raises if it comes from the host. In a Tensor, it gives a row of NaN, or of False.
    With `axis`, it is NumPy's `take`, for any shape, and treats indices as `take_along_axis` does.
    """
    w = w if isinstance(w, Tensor) else host.numbers(w)
    if axis is not None:
        along = axis_of(axis, w.ndim)
        if along or w.ndim != 2 or not isinstance(w, Tensor) or not w.layout.format.quantized:
            return _take_on_axis(checks.dense("take", w), indices, along)
    if len(w.shape) != 2:
        raise ShapeError(f"take needs a matrix or an axis, got shape {w.shape}")
    indices = indices_in(indices, range(w.shape[0]), f"{w.shape[0]} rows", device_of([w, indices]))
    check_exact(w)
    result: Tensor = launch(_plan_take, (w, indices))
    is_mask = w.layout.format is BOOL if isinstance(w, Tensor) else w.dtype.kind == "b"
    return result > 0 if is_mask else result


def _take_on_axis(x: Tensor | NDArray[Any], indices: Operand, axis: int) -> Tensor:
    indices = indices if isinstance(indices, Tensor) else host.numbers(indices)
    line = indices.reshape([indices.size if other == axis else 1 for other in range(x.ndim)])
    return take_along_axis(x, line, axis).reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _plan_take(plan: Builder, w: View, indices: View) -> View:
    checks.weights(w=w)
    checks.blocks_along(w, -1, "w", "pass it without .T")
    (rows, k), count = w.shape, indices.size
    out = plan.tensor(F32, (*indices.shape, k))
    if not out.size:
        return out
    whole_rows(plan, out)  # refuses a row that exceeds a binding
    wanted = contiguous(plan, indices, any_base=True).reshaped(count, 1).broadcast((count, k))
    table = [piece["w"] for piece in pieces({"w": whole_rows(plan, w)})]
    for piece in pieces({"out": out.reshaped(count, k), "indices": wanted}):
        first = 0
        for part in table:
            _launch_take(plan, piece | {"w": part}, first, rows)
            first += part.shape[0]
    return out


def _launch_take(plan: Builder, views: dict[str, View], first: int, rows: int) -> None:
    w, (m, k) = views["w"], views["out"].shape
    kernel = Take(w=w.operand, indexed="indices" in views)
    parameters = {"m": m, "n": w.shape[0], "k": k, "first": first, "rows": rows}
    parameters |= {"w_row_stride": w.strides[0], "w_k_stride": w.strides[1], **addressing(views, 0)}
    plan.launch(kernel, ceil_div(m * ceil_div(k, 4), kernel.threads), views, parameters)


def dequantized(tensor: Tensor) -> Tensor:
    """Returns a quantized Tensor's values as f32."""
    axes = tensor.layout.blocks_last
    rows = tensor.transpose(axes)
    floats: Tensor = launch(_plan_dequantized, (rows.reshape(prod(rows.shape[:-1]), rows.shape[-1]),))
    return floats.reshape(rows.shape).transpose(axes)


def _plan_dequantized(plan: Builder, w: View) -> View:
    out = plan.tensor(F32, w.shape)
    for piece in pieces({"w": w, "out": whole_rows(plan, out)}) if out.size else ():
        _launch_take(plan, piece, 0, piece["w"].shape[0])
    return out


def take_along_axis(x: Operand, indices: Operand, axis: SupportsIndex | None = -1) -> Tensor:
    """Returns x's elements at `indices` along an axis, as NumPy does. The other axes broadcast.

    A negative index counts from the end. One out of range raises if it comes from the host; in a Tensor, it
    gives NaN, the lowest i32, or False.
    """
    values = checks.dense("take_along_axis", x)
    if axis is None:
        values, axis = values.reshape(-1), 0
    along = axis_of(axis, len(values.shape))
    size = values.shape[along]
    indices = indices_in(indices, range(-size, size), f"an axis of size {size}", device_of([x, indices]))
    format = checks.common_format(checks.kind_of(values))
    result: Tensor = launch(_plan_gather, (operand_for(format, values, indices.device), indices), along)
    return result


def _plan_gather(plan: Builder, x: View, indices: View, axis: int) -> View:
    if len(x.shape) != len(indices.shape):
        raise ShapeError(f"x and indices need as many axes as each other, got {x.shape} and {indices.shape}")
    if x.layout.from_host and x.format is I32:
        x = as_f32(plan, x)
    start = x.slice(axis, 0, 1)
    shape = checks.broadcast(f"the other axes of {x.shape} and {indices.shape}", start.shape, indices.shape)
    out, bounds = plan.tensor(x.format if x.format.integral else F32, shape), x.layout.bounds
    views = {"out": out, "indices": indices.broadcast(shape)}
    views["start"] = counter(shape, start.broadcast(shape).strides, x.offset)
    along = {"length": x.shape[axis], "step": x.strides[axis], "missing": MISSING[out.format]}
    for piece in pieces(collapsed(views, len(shape))) if out.size else ():
        rank = len(piece["out"].shape)
        kernel = Gather(x=Access(x.format, "repeated"), rank=rank)
        for slot, first, last in zip(x.slots, bounds, bounds[1:]):
            parameters = {**along, **addressing(piece, rank), "first": first, "held": last - first}
            plan.launch_each(kernel, piece["out"].size, {**piece, "x": slot}, parameters)
    return out
