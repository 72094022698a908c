"""The embedding look-up."""

from cera_wgpu.errors import FormatError, RowIndexError, ShapeError
from cera_wgpu.formats import host
from cera_wgpu.formats.table import F32, I32
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.movement import Take
from cera_wgpu.ops import checks
from cera_wgpu.ops.launch import device_of, launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import contiguous, whole_rows
from cera_wgpu.planning.views import View, pieces
from cera_wgpu.tensor import Operand, Tensor, array


def take(w: Operand, indices: Operand) -> Tensor:
    """Rows of a matrix, as f32. A host index out of range raises; one in a Tensor gives a row of NaN."""
    if not isinstance(indices, Tensor):
        w = w if isinstance(w, Tensor) else host.numbers(w)
        values = host.numbers(indices)
        if values.size and values.dtype.kind not in "iu":
            raise FormatError(f"indices must be integers, got {values.dtype}")
        _check_matrix(w.shape)
        if (outside := values[(values < 0) | (values >= w.shape[0])]).size:
            raise RowIndexError(f"index {outside[0]} is out of range for {w.shape[0]} rows")
        indices = array(values, "i32", device=device_of([w]))
    result: Tensor = launch(_plan, (w, indices))
    return result


def _check_matrix(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ShapeError(f"take needs a matrix, got shape {shape}")


def _plan(plan: Builder, w: View, indices: View) -> View:
    checks.weights(w=w)
    _check_matrix(w.shape)
    checks.blocks_along(w, -1, "w", "pass it without .T")
    if indices.format is not I32:
        raise FormatError(f"indices must be integers, got {indices.format}")
    (rows, k), count = w.shape, indices.size
    out = plan.tensor(F32, (*indices.shape, k))
    if not out.size:
        return out
    whole_rows(plan, out)  # refuses a row that exceeds a binding
    wanted = contiguous(plan, indices, any_base=True).reshaped(count, 1).broadcast((count, k))
    table = [piece["w"] for piece in pieces({"w": whole_rows(plan, w)})]
    for piece in pieces({"out": out.reshaped(count, k), "indices": wanted}):
        first, m = 0, piece["out"].shape[0]
        for part in table:
            kernel = Take(part.operand)
            parameters = {
                "m": m,
                "n": part.shape[0],
                "k": k,
                "first": first,
                "rows": rows,
                "w_base": part.base,
            }
            parameters |= {"w_row_stride": part.strides[0], "w_k_stride": part.strides[1]}
            parameters |= {f"{name}_base": view.base for name, view in piece.items()}
            plan.launch(kernel, ceil_div(m * ceil_div(k, 4), kernel.threads), piece | {"w": part}, parameters)
            first += part.shape[0]
    return out
