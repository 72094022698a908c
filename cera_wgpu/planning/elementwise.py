"""Plans of copies, and of operations element by element."""

from cera_wgpu.errors import LimitError
from cera_wgpu.formats.table import F32
from cera_wgpu.kernels.movement import Map
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.views import View, addressing, collapsed, pieces


def map_into(plan: Builder, operation: str, out: View, *inputs: View) -> View:
    views = {name: view.broadcast(out.shape) for name, view in zip("ab", inputs)} | {"out": out}
    for piece in pieces(collapsed(views, len(out.shape))):
        rank = len(piece["out"].shape)
        kernel = Map(operation, tuple(view.format for view in inputs), rank)
        plan.launch_each(kernel, piece["out"].size, piece, addressing(piece, rank))
    return out


def zeros(plan: Builder, shape: tuple[int, ...] = ()) -> View:
    return map_into(plan, "zero", plan.tensor(F32, shape))


def copied(plan: Builder, view: View) -> View:
    return map_into(plan, "copy", plan.tensor(view.format, view.shape), view)


def contiguous(plan: Builder, view: View) -> View:
    return view if view.contiguous else copied(plan, view)


def as_f32(plan: Builder, view: View) -> View:
    """Contiguous, and f32."""
    if view.format is F32 and view.contiguous:
        return view
    return map_into(plan, "convert", plan.tensor(F32, view.shape), view)


def whole_rows(plan: Builder, view: View) -> View:
    """The view, or a copy of it, with each row along the last axis in one shard."""
    if view.format.quantized or not view.cut():
        return view
    k = view.shape[-1]
    if k * view.format.block_bytes > plan.device.binding_bytes:
        raise LimitError(
            f"a row of {k} {view.format} values exceeds the {plan.device.binding_bytes} bytes of one binding"
        )
    # Each row lies within a stretch of `span` elements, and no shard ends inside such a stretch.
    span = k * view.strides[-1] or 1
    reach = sum((size - 1) * stride for size, stride in zip(view.shape, view.strides) if stride % span)
    whole = view.offset % span + reach < span and not any(bound % span for bound in view.layout.bounds)
    return view if whole else copied(plan, view)
