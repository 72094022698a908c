"""Plans of copies, and of operations element by element."""

from cera_wgpu.errors import LimitError
from cera_wgpu.formats.layout import TILE_ROWS, header, tile_bytes
from cera_wgpu.formats.storage import lay_out
from cera_wgpu.formats.table import F32
from cera_wgpu.kernels.movement import CopyPlane, Map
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
    """A contiguous copy in the same format, in a storage of its own."""
    if view.format.quantized:
        return _copied_rows(plan, view)
    return map_into(plan, "copy", plan.tensor(view.format, view.shape), view)


def _copied_rows(plan: Builder, view: View) -> View:
    """The blocks stay as they are, and only their places in the tiles change."""
    out, format, k = plan.tensor(view.format, view.shape), view.format, view.shape[-1]
    if not out.size:
        return out
    book = len(header(format))
    for slot in out.slots if book else ():
        words = lay_out(F32, (book // 4,), plan.device.binding_bytes)
        target, source = (View(words, (one,), words.shape, words.strides) for one in (slot, view.slot))
        map_into(plan, "copy", target, source)
    rows = {name: v.strided(v.shape[:-1], v.strides[:-1]) for name, v in (("w", view), ("out", out))}
    for piece in pieces(collapsed(rows, len(view.shape) - 1)):
        rank, start = len(piece["out"].shape), book
        for plane in format.planes:
            size = k // format.block * plane.size
            parameters = {"tile": tile_bytes(format, k) // 4, "start": start, "unit": plane.unit}
            parameters["parts"] = size // min(plane.unit, 4)
            count = piece["out"].size * parameters["parts"]
            plan.launch_each(CopyPlane(rank=rank), count, piece, parameters | addressing(piece, rank))
            start += TILE_ROWS * size
    return out


def contiguous(plan: Builder, view: View, *, any_base: bool = False) -> View:
    """The view or a copy, in row-major order. It starts its storage, unless the kernel takes `any_base`."""
    return view if view.contiguous and (any_base or not view.offset) else copied(plan, view)


def as_f32(plan: Builder, view: View, *, any_base: bool = False) -> View:
    """Like `contiguous`, and in f32."""
    if view.format is F32:
        return contiguous(plan, view, any_base=any_base)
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
    if min(view.strides) >= 0:
        for span in {k * view.strides[-1], *view.strides[:-1]}:
            # Each row lies within a stretch of `span` elements, and no shard ends inside such a stretch.
            if span > (k - 1) * view.strides[-1] and not any(bound % span for bound in view.layout.bounds):
                reach = sum((size - 1) * step for size, step in zip(view.shape, view.strides) if step % span)
                if view.offset % span + reach < span:
                    return view
    return copied(plan, view)
