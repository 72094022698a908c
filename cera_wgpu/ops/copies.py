"""The operations that only move elements."""

from collections.abc import Iterable
from typing import Any, SupportsIndex

from cera_wgpu.errors import ShapeError
from cera_wgpu.formats.indexing import axis_of
from cera_wgpu.formats.table import Format
from cera_wgpu.ops import arguments, checks
from cera_wgpu.ops.launch import device_of, launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import copied, map_into
from cera_wgpu.planning.views import View
from cera_wgpu.tensor import Operand, Tensor


def concat(tensors: Iterable[Operand], axis: SupportsIndex | None = 0) -> Tensor:
    """Returns the operands joined along an axis. With `axis=None`, they are flattened first."""
    values = [checks.dense("concat", operand) for operand in tensors]
    if not values:
        raise ShapeError("concat needs at least one operand")
    if axis is None:
        values, axis = [value.reshape(-1) for value in values], 0
    shapes, kinds = [value.shape for value in values], set(map(checks.kind_of, values))
    along = axis_of(axis, len(shapes[0]))
    if len({(len(shape), shape[:along], shape[along + 1 :]) for shape in shapes}) > 1:
        raise ShapeError(
            f"concat needs shapes that differ only in axis {axis}, got {', '.join(map(str, shapes))}"
        )
    format, device = checks.common_format(*kinds), device_of(values)
    return joined([arguments.operand_for(format, value, device) for value in values], along, format)


def joined(tensors: list[Tensor], axis: int, format: Format) -> Tensor:
    result: Tensor = launch(_plan_concat, tensors, axis, format)
    return result


def _plan_concat(plan: Builder, *operands: Any) -> View:
    *views, axis, format = operands
    shape, start = list(views[0].shape), 0
    shape[axis] = sum(view.shape[axis] for view in views)
    out = plan.tensor(format, tuple(shape))
    for view in views:
        map_into(plan, "convert", out.slice(axis, start, start + view.shape[axis]), view)
        start += view.shape[axis]
    return out


def packed(tensor: Tensor) -> Tensor:
    """Returns a copy that fills a storage of its own, in row-major order if its blocks allow."""
    if tensor.layout.block_axis != -1:
        axes = tensor.layout.blocks_last
        return packed(tensor.transpose(axes)).transpose(axes)
    copy: Tensor = launch(copied, (tensor,))
    if source := arguments.source_of(tensor):
        arguments.register(copy, source)
    return copy.viewed_as(copy.layout._replace(from_host=tensor.layout.from_host))
