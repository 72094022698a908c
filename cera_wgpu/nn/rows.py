"""The operations along the rows of a tensor: softmax, norms, and finding the largest values."""

from math import prod
from typing import SupportsIndex

from cera_wgpu.errors import LimitError, ShapeError
from cera_wgpu.formats.indexing import axis_of
from cera_wgpu.nn.checks import amount, count
from cera_wgpu.ops import checks, fusion, reductions
from cera_wgpu.ops.arguments import check_exact, operand_for
from cera_wgpu.ops.copies import concat
from cera_wgpu.ops.elementwise import apply, exp, log, sqrt
from cera_wgpu.ops.launch import device_of, launch
from cera_wgpu.ops.take import take_along_axis
from cera_wgpu.planning import rows
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.views import View
from cera_wgpu.tensor import Operand, Tensor, array


def softmax(x: Operand, axis: SupportsIndex = -1) -> Tensor:
    """Returns exp(x) / sum(exp(x)) along an axis."""
    return _exponential("softmax", x, axis)


def log_softmax(x: Operand, axis: SupportsIndex = -1) -> Tensor:
    """Returns the logarithm of the softmax along an axis, which stays finite where the softmax underflows."""
    return _exponential("log_softmax", x, axis)


def _exponential(name: str, x: Operand, axis: SupportsIndex) -> Tensor:
    values = checks.dense(name, x)
    if not values.shape:
        raise ShapeError(f"{name} needs an axis, got shape ()")
    along = axis_of(axis, values.ndim)
    if not values.size or (along == values.ndim - 1 and _is_one_row(values.shape[-1], [x])):
        result: Tensor = launch(_plan_normalized, (values, None, None), name, 0.0)
        return result
    tensor = _on_device(values, x).astype("f32")
    with fusion.fusing():
        shifted = tensor - reductions.max(tensor, along, keepdims=True)
        total = reductions.sum(powers := exp(shifted), along, keepdims=True)
        return fusion.computed(powers / total if name == "softmax" else shifted - log(total))


def _on_device(values: Operand, *operands: object) -> Tensor:
    return values if isinstance(values, Tensor) else array(values, "f32", device=device_of(operands))


def _is_one_row(length: int, operands: list[object]) -> bool:
    """Whether the row kernel takes rows this long. Longer ones are done with reductions."""
    return length <= min(rows.LONGEST_ROW, device_of(operands).profile.binding_bytes // 4)


def layer_norm(
    x: Operand, weight: "Operand | None" = None, bias: "Operand | None" = None, *, eps: float = 1e-5
) -> Tensor:
    """Returns (x - mean) / sqrt(variance + eps) * weight + bias, along the last axis."""
    values, eps = checks.dense("layer_norm", x), amount("eps", eps)
    weight, bias = addends = [None if v is None else checks.dense("layer_norm", v) for v in (weight, bias)]
    if not values.shape:
        raise ShapeError("layer_norm needs an axis, got shape ()")
    for name, addend in zip(("weight", "bias"), addends):
        if addend is not None and addend.shape != values.shape[-1:]:
            raise ShapeError(
                f"{name} must have the shape of x's last axis, got {addend.shape} and {values.shape}"
            )
    if not values.size or _is_one_row(values.shape[-1], [x, weight, bias]):
        result: Tensor = launch(_plan_normalized, (values, weight, bias), "layer_norm", eps)
        return result
    tensor = _on_device(values, x, weight, bias)
    with fusion.fusing():
        centred = tensor - reductions.mean(tensor, -1, keepdims=True)
        y = centred / sqrt(reductions.mean(centred * centred, -1, keepdims=True) + eps)
        y = y if weight is None else y * weight
        return fusion.computed(y if bias is None else y + bias)


@fusion.fused
def group_norm(
    x: Operand,
    num_groups: int,
    weight: "Operand | None" = None,
    bias: "Operand | None" = None,
    eps: float = 1e-5,
) -> Tensor:
    """Returns x of shape (N, C, ...) normalized in groups of channels, times weight, plus bias."""
    tensor = _on_device(checks.dense("group_norm", x), x, weight, bias)
    groups, shape = count("num_groups", num_groups), tensor.shape
    if len(shape) < 2 or shape[1] % groups:
        raise ShapeError(
            f"group_norm needs x of shape (N, C, ...) with C a multiple of {groups}, got {shape}"
        )
    y = layer_norm(tensor.reshape(shape[0], groups, prod(shape[1:]) // groups), eps=eps).reshape(shape)
    for name, given, function in ("weight", weight, "multiply"), ("bias", bias, "add"):
        if given is not None:
            if (values := checks.dense("group_norm", given)).shape != shape[1:2]:
                raise ShapeError(f"{name} must have one value a channel, got {values.shape} and {shape}")
            y = apply(function, y, values.reshape(shape[1], *[1] * (len(shape) - 2)))
    return y


def _plan_normalized(
    plan: Builder, x: View, weight: View | None, bias: View | None, name: str, eps: float
) -> View:
    return rows.normalize(plan, name, x, weight, bias, eps)


def argmax(x: Operand) -> Tensor:
    """Returns the first place of the largest value along the last axis, as i32. A NaN is the largest."""
    values = checks.dense("argmax", x)
    if not values.shape or not values.shape[-1]:
        raise ShapeError(f"argmax needs a last axis that is not empty, got shape {values.shape}")
    if checks.kind_of(values) == "i32":  # which f32 would round
        return _top_places(array(values), 1)[..., 0]
    check_exact(values)
    result: Tensor = launch(rows.argmax, (values,))
    return result


def topk(x: Operand, k: int) -> tuple[Tensor, Tensor]:
    """Returns the k largest values along the last axis, the largest first, and their places as i32.

    A NaN is the largest. Equal values come in the order of their places.
    """
    values, k = checks.dense("topk", x), count("k", k, 0)
    tensor = operand_for(checks.common_format(checks.kind_of(values)), values, device_of([x]))
    if not tensor.shape or k > tensor.shape[-1]:
        raise ShapeError(f"topk needs a last axis of {k} values or more, got shape {tensor.shape}")
    places = _top_places(tensor, k)
    return take_along_axis(tensor, places), places


def _top_places(x: Tensor, k: int) -> Tensor:
    """A row whose sort exceeds a binding is sorted in stretches, and then the best of each are."""
    length, longest = x.shape[-1], x.device.profile.binding_bytes // 8
    if length <= longest:
        places: Tensor = launch(rows.top_k, (x,), k)
        return places
    if 2 * k > longest:
        raise LimitError(
            f"topk finds at most {longest // 2} values in a row of more than {longest}, got k = {k}"
        )
    starts = range(0, length, longest)
    best = concat([_top_places(x[..., i : i + longest], min(k, length - i)) + i for i in starts], -1)
    return take_along_axis(best, _top_places(take_along_axis(x, best), k))
