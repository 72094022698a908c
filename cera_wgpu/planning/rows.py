"""Plans of the operations along each row of a tensor."""

from collections.abc import Iterator
from math import prod

from cera_wgpu.errors import LimitError
from cera_wgpu.formats.table import F32, I32
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.rows import Argmax, RmsNorm, RowKernel, Softmax
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import as_f32, contiguous, whole_rows
from cera_wgpu.planning.views import View, Views, addressing, pieces


def _rows(plan: Builder, x: View, out: View) -> Iterator[tuple[Views, int, dict[str, int]]]:
    """Pieces of whole rows of x as contiguous f32, and of `out`; with their count and parameters."""
    shape = count, k = prod(x.shape[:-1]), x.shape[-1]
    if k > RowKernel.longest:
        raise LimitError(
            f"a row of {k} values is longer than the {RowKernel.longest} that this operation takes"
        )
    if x.size:
        rows = whole_rows(plan, as_f32(plan, x, any_base=True).reshaped(*shape))
        for piece in pieces({"x": rows, "out": out.reshaped(count, out.size // count).broadcast(shape)}):
            yield piece, piece["x"].shape[0], {"k": k} | addressing(piece, 0)


def rms_norm(plan: Builder, x: View, gains: View, eps: float) -> View:
    out, gains = plan.tensor(F32, x.shape), contiguous(plan, gains)
    for piece, count, parameters in _rows(plan, x, out):
        strides = {"x_row_stride": x.shape[-1], "x_k_stride": 1, "gains_row_stride": 0, "gains_k_stride": 1}
        kernel = RmsNorm(piece["x"].operand, gains.operand)
        plan.launch(kernel, count, piece | {"gains": gains}, {**parameters, **strides, "eps": eps})
    return out


def softmax(plan: Builder, x: View) -> View:
    out = plan.tensor(F32, x.shape)
    for piece, count, parameters in _rows(plan, x, out):
        plan.launch(Softmax(), count, piece, parameters)
    return out


def argmax(plan: Builder, x: View) -> View:
    out = plan.tensor(I32, x.shape[:-1])
    for piece, count, parameters in _rows(plan, x, out):
        source, base, k = piece["x"].slot, piece["x"].base, parameters["k"]
        while True:
            parts = ceil_div(k, Argmax.each * Argmax(True, True).threads)
            kernel = Argmax(first=k == parameters["k"], last=parts == 1)
            target = piece["out"].slot if kernel.last else plan.scratch(8 * count * parts)
            places = {"k": k, "pieces": parts, "x_base": base, "out_base": piece["out"].base * kernel.last}
            plan.launch(kernel, count * parts, {"x": source, "out": target}, places)
            if kernel.last:
                break
            source, base, k = target, 0, parts
    return out
