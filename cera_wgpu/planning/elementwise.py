"""Plans of copies, and of operations element by element."""

from collections.abc import Sequence

from cera_wgpu.errors import LimitError
from cera_wgpu.formats.layout import TILE_ROWS, header, tile_bytes
from cera_wgpu.formats.storage import lay_out
from cera_wgpu.formats.table import F32, I32
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.functions import Call, Expression, Function, version
from cera_wgpu.kernels.movement import Access, CopyPlane, Map
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.views import View, addressing, collapsed, counter, pieces


def power_of_two(value: int) -> int:
    """Rounds up to a power of two."""
    return 1 << max(value - 1, 0).bit_length()


def workgroup_size(plan: Builder, most: int = 256) -> int:
    """The threads of a kernel whose threads exchange values: a power of two. Barriers are slow on a CPU."""
    return power_of_two(min(plan.device.threads, 64 if plan.device.cpu else most) + 1) // 2


def evaluate(
    plan: Builder, expression: Expression, out: View, inputs: Sequence[View], constants: Sequence[float] = ()
) -> View:
    """Writes an expression of the inputs, which are broadcast, to `out`."""
    views = {f"in{i}": view.broadcast(out.shape) for i, view in enumerate(inputs)} | {"out": out}
    values = {f"constant{i}": value for i, value in enumerate(constants)}
    for piece in pieces(collapsed(views, len(out.shape))) if out.size else ():
        piece = collapsed(piece, len(piece["out"].shape))
        *sources, target = (_access(view, name == "out") for name, view in piece.items())
        rank, count = len(piece["out"].shape), piece["out"].size
        vectors = 1 if plan.device.cpu else 2
        kernel = Map(expression=expression, inputs=tuple(sources), out=target, rank=rank, vectors=vectors)
        groups = ceil_div(count, 4 * vectors * kernel.threads)
        plan.launch(kernel, groups, piece, {**addressing(piece, rank), **values, "count": count}, work=count)
    return out


def _access(view: View, written: bool) -> Access:
    """A buffer is padded to whole vectors, so the last one can be read, and written if nothing follows it."""
    if view.slot < 0:
        return Access(view.format, "counter")
    overhang = not written or view.size % 4 == 0 or view.offset + view.size in view.layout.bounds
    if view.aligned or (view.contiguous and view.base % 4 == 0 and overhang):
        return Access(view.format, "vector")
    repeated = not any(view.strides) or (view.strides[-1] == 0 and view.shape[-1] % 4 == 0)
    return Access(view.format, "repeated" if repeated and not written else "scalars")


def map_into(plan: Builder, operation: str, out: View, *inputs: View) -> View:
    """Writes a function of lib/functions.wgsl to `out`, or does "copy", "convert" or "zero"."""
    if operation == "zero":
        return filled(plan, out, 0)
    if operation not in ("copy", "convert"):
        return call_into(plan, version(operation, "i32" if out.format is I32 else "f32"), out, inputs)
    if inputs[0].format.integral == out.format.integral:
        return evaluate(plan, Expression(), out, inputs)
    return call_into(plan, version("to_i32" if out.format.integral else "to_f32"), out, inputs)


def call_into(plan: Builder, function: Function, out: View, inputs: Sequence[View]) -> View:
    """Writes one call to `out`. Integers are converted where the function takes a float."""
    calls: list[Call] = []
    arguments = list(range(len(inputs)))
    for i, (view, type) in enumerate(zip(inputs, function.arguments, strict=True)):
        if view.format.integral and type == "f32":
            arguments[i] = len(inputs) + len(calls)
            calls.append(Call(version("to_f32", "i32"), (i,)))
    return evaluate(plan, Expression(calls=(*calls, Call(function, tuple(arguments)))), out, inputs)


def filled(plan: Builder, out: View, value: float) -> View:
    type, constant = ("i32", int(value)) if out.format.integral else ("f32", float(value))
    return evaluate(plan, Expression(constants=(type,)), out, (), (constant,))


def counted(plan: Builder, count: int) -> View:
    """The i32 from 0 up to `count`."""
    return evaluate(plan, Expression(), plan.tensor(I32, (count,)), [counter((count,), (1,))])


def zeros(plan: Builder, shape: tuple[int, ...] = ()) -> View:
    return filled(plan, plan.tensor(F32, shape), 0)


def copied(plan: Builder, view: View) -> View:
    """A contiguous copy in the same format, in a storage of its own."""
    if view.format.quantized:
        return _copied_rows(plan, view)
    return map_into(plan, "copy", plan.tensor(view.format, view.shape), view)


def _copied_rows(plan: Builder, view: View) -> View:
    """Copies quantized rows to new tiles, without changing their blocks."""
    out, format, k = plan.tensor(view.format, view.shape), view.format, view.shape[-1]
    if not out.size:
        return out
    codebook = len(header(format))
    for slot in out.slots if codebook else ():
        words = lay_out(F32, (codebook // 4,), plan.device.binding_bytes)
        target, source = (View(words, (one,), words.shape, words.strides) for one in (slot, view.slot))
        map_into(plan, "copy", target, source)
    rows = {name: v.without_last_axis() for name, v in (("w", view), ("out", out))}
    for piece in pieces(collapsed(rows, len(view.shape) - 1)):
        rank, start = len(piece["out"].shape), codebook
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


def in_fewest_shards(plan: Builder, view: View) -> View:
    """The view, or a copy if it crosses shards. That lies in one shard if a binding holds it."""
    return copied(plan, view) if view.cut() else view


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
