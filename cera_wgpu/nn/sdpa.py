"""Attention with no cache, by PyTorch's rules."""

from collections.abc import Iterator
from dataclasses import replace
from math import e, inf, log2, prod

from cera_wgpu.errors import FormatError, LimitError, ShapeError
from cera_wgpu.formats import host
from cera_wgpu.formats.table import BOOL, F16, F32, I32
from cera_wgpu.kernels.attention import AttentionForm, MatrixAttention, Recompute, Spans
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.cache import LARGEST_HEAD, Heads, Pack, Ranges
from cera_wgpu.nn.checks import amount
from cera_wgpu.ops import checks, fusion, reductions
from cera_wgpu.ops.elementwise import where
from cera_wgpu.ops.launch import device_of, launch
from cera_wgpu.planning.attention import UNBOUNDED, attend
from cera_wgpu.planning.attention_choice import attention_choice
from cera_wgpu.planning.attention_defaults import AttentionProblem
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import copied, map_into, zeros
from cera_wgpu.planning.views import View, Views, addressing, collapsed
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Operand, Tensor, array

SEQUENCE, KV_HEAD, GROUP, TOKEN = range(4)


def scaled_dot_product_attention(
    q: Operand,
    k: Operand,
    v: Operand,
    mask: "Operand | None" = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    precision: str = "exact",
) -> Tensor:
    """Returns softmax(q @ k.mT * scale + mask) @ v, without ever storing the scores whole.

    The operands have shape (..., heads, tokens, head size), and the heads of k and v may divide those of q.
    `mask` broadcasts to (..., heads, queries, keys). A bool mask keeps the scores where it is true, and a
    float one is added to them. An integer mask counts as bool if it has a positive value and no negative one,
    and is added otherwise. With `is_causal`, query i sees keys 0 to i. A query that sees no key gives zeros.
    `scale` defaults to 1 / sqrt(head size). "fast" precision uses f16 operands on matrix units.
    """
    if mask is not None and is_causal:
        raise FormatError("give a mask or is_causal, not both")
    mask = None if mask is None else _kernel_mask(mask, device_of([q, k, v, mask]))
    scale = None if scale is None else amount("scale", scale, -1e38)
    result: Tensor = launch(_plan, (q, k, v, mask), bool(is_causal), scale, checks.is_fast(precision))
    return result


def _kernel_mask(mask: Operand, device: Device) -> Tensor:
    """Returns the mask as kernels take it: i32 that keeps the scores where it is 1, or floats to add."""
    values = mask if isinstance(mask, Tensor) else host.numbers(mask)
    format = values.layout.format if isinstance(values, Tensor) else host.natural_format(values)
    if not isinstance(values, Tensor):
        values = array(values, "f32" if format is I32 else None, device=device)
    if format is BOOL or not values.size:
        return values.astype("i32")
    if format is not I32:
        checks.kind_of_layout("a mask", values.layout)
        return values
    # Both 0/1 and 0/-10000 are common. The device tells them apart, so that nothing is read back.
    with fusion.fusing():
        numbers = values.astype("f32")
        keeps = (reductions.min(numbers) >= 0) & (reductions.max(numbers) > 0)
        return fusion.computed(where(keeps, where(numbers, 0.0, -inf), numbers))


def _plan(
    plan: Builder, q: View, k: View, v: View, mask: View | None, causal: bool, scale: float | None, fast: bool
) -> View:
    checks.floats(q=q, k=k, v=v)
    shapes = f"q {q.shape}, k {k.shape} and v {v.shape}"
    rank = max(len(view.shape) for view in (q, k, v))
    if (
        min(len(view.shape) for view in (q, k, v)) < 2
        or q.shape[-1] != k.shape[-1]
        or k.shape[-2] != v.shape[-2]
    ):
        raise ShapeError(f"attention needs shapes (..., L, E), (..., S, E) and (..., S, Ev), got {shapes}")
    q, k, v = (view.broadcast((1,) * (max(rank, 3) - len(view.shape)) + view.shape) for view in (q, k, v))
    *batch, kv_heads = checks.broadcast(
        f"the batches of {shapes}", (*q.shape[:-3], 1), k.shape[:-2], v.shape[:-2]
    )
    heads = kv_heads if q.shape[-3] == 1 else q.shape[-3]
    if heads and (not kv_heads or heads % kv_heads):
        raise ShapeError(f"the heads of k and v must divide those of q, got {shapes}")
    if (size := max(q.shape[-1], v.shape[-1])) > LARGEST_HEAD:
        raise LimitError(f"attention takes a head size up to {LARGEST_HEAD}, got {size}")
    scores = (*batch, heads, q.shape[-2], k.shape[-2])
    if mask and (
        len(mask.shape) > rank or checks.broadcast("the mask and the scores", mask.shape, scores) != scores
    ):
        raise ShapeError(f"a mask of shape {mask.shape} does not fit scores of shape {scores[-rank:]}")
    out = plan.tensor(F32, (*scores[:-1], v.shape[-1]))
    if not out.size or not k.shape[-2]:
        return map_into(plan, "zero", out).reshaped(*out.shape[-rank:])
    if not q.shape[-1]:  # every score is an empty sum
        q, k = (zeros(plan).broadcast((*view.shape[:-1], 1)) for view in (q, k))
    views = {"q": q.broadcast((*scores[:-1], q.shape[-1])), "out": out}
    views |= {
        name: view.broadcast((*batch, kv_heads, *view.shape[-2:])) for name, view in (("k", k), ("v", v))
    }
    views |= {"mask": mask.broadcast(scores)} if mask else {}
    views = {name: _by_sequence(plan, view, kv_heads) for name, view in views.items()}
    for piece in _pieces(plan, views, causal):
        _attend(plan, piece, causal, q.shape[-1] ** -0.5 if scale is None else scale, fast)
    return out.reshaped(*out.shape[-rank:])


def _by_sequence(plan: Builder, view: View, kv_heads: int) -> View:
    """The view with the axes (sequence, KV head, head of its group, token, last)."""
    merged = collapsed({"": view}, len(view.shape) - 3)[""]
    if len(merged.shape) > 4:
        merged = copied(plan, view).reshaped(prod(view.shape[:-3]), *view.shape[-3:])
    return (merged if len(merged.shape) == 4 else merged.with_axis(0)).split(1, kv_heads)


def _pieces(plan: Builder, views: Views, causal: bool) -> Iterator[Views]:
    """Cuts the work until each operand, and its packed copy, lies in one binding."""
    size = 32 * ceil_div(max(views["q"].shape[-1], views["v"].shape[-1]), 8)
    rows = max(prod(views["q"].shape[:-1]), 2 * prod(views["k"].shape[:-1]))
    if rows * size <= plan.device.binding_bytes and not any(view.cut() for view in views.values()):
        yield views
        return
    shape = views["q"].shape[: TOKEN if causal else TOKEN + 1]
    axis = next((axis for axis, count in enumerate(shape) if count > 1), None)
    if axis is None:
        raise LimitError(
            f"one head of this attention exceeds the {plan.device.binding_bytes} bytes of one binding"
        )
    for limits in (0, shape[axis] // 2), (shape[axis] // 2, shape[axis]):
        cut = {n: v if n in "kv" and axis > KV_HEAD else v.slice(axis, *limits) for n, v in views.items()}
        yield from _pieces(plan, cut, causal)


def _attend(plan: Builder, grouped: Views, causal: bool, scale: float, fast: bool) -> None:
    sequences, kv_heads, ratio, length, _ = grouped["q"].shape
    views = {
        name: view.strided(
            (sequences, kv_heads * view.shape[GROUP], *view.shape[TOKEN:]),
            (
                view.strides[SEQUENCE],
                view.strides[GROUP if view.shape[GROUP] > 1 else KV_HEAD],
                *view.strides[TOKEN:],
            ),
        )
        for name, view in grouped.items()
    }
    q, k, v, mask = views["q"], views["k"], views["v"], views.get("mask")
    tokens, context, size = sequences * length, k.shape[2], max(q.shape[3], v.shape[3])
    form = AttentionForm(
        Heads(size, "f16"),
        "dense",
        "explicit" if mask else "causal" if causal else "none",
        mask.format if mask else None,
        shifted=not (k.format is F16 and v.format is F16),
        aligned=v.shape[3] % 4 == 0,
    )
    problem = AttentionProblem(form, tokens, sequences, kv_heads * ratio, kv_heads, context, fast)
    if not fast or not isinstance((choice := attention_choice(plan, problem)).kernel, MatrixAttention):
        form = replace(form, heads=Heads(size, "f32"), shifted=False)
        choice = attention_choice(plan, problem := replace(problem, form=form))

    bindings: dict[str, View | int] = dict(views)
    parameters: dict[str, int | float] = {
        **addressing(views, 4),
        "scale": scale * log2(e),
        "window": UNBOUNDED,
    }
    parameters |= {f"{name}_size": view.shape[3] for name, view in views.items()}
    parameters |= {"tokens": tokens, "length": length, "context": context, "ratio": ratio}
    parameters |= {"heads": problem.heads, "kv_heads": kv_heads}
    if form.shifted:
        bindings["ranges"], parts = zeros(plan, (sequences, kv_heads, 2)), ceil_div(context, Ranges.tokens)
        sizes = {"parts": parts, "quads": ceil_div(size, 4)}
        plan.launch(
            Ranges(k=k.operand, v=v.operand), sequences * kv_heads * parts, bindings, parameters | sizes
        )
    if mask:
        rows = (size if stride else 1 for size, stride in zip(mask.shape[:3], mask.strides))
        spans = bindings["spans"] = plan.tensor(I32, (*rows, 2))
        sizes = {f"size{axis}": count for axis, count in enumerate(spans.shape)}
        plan.launch(Spans(mask=mask.format), spans.size // 2, bindings, parameters | sizes)
        strides = spans.broadcast((*mask.shape[:3], 2)).strides
        parameters |= {f"spans_stride{axis}": stride // 2 for axis, stride in enumerate(strides)}
    bindings["queries"] = plan.scratch(32 * tokens * problem.heads * form.heads.octets)
    bindings["cache"] = plan.scratch(sequences * context * form.heads.token_bytes(kv_heads))
    pack = Pack(heads=form.heads, q=q.operand, k=k.operand, v=v.operand, shifted=form.shifted)
    octets = (tokens * problem.heads + sequences * context * kv_heads) * form.heads.octets
    plan.launch_each(pack, octets, bindings, parameters)
    attend(plan, problem, choice, bindings, parameters)
    if form.shifted:
        recompute = Recompute(form=form, q=q.operand, k=k.operand, v=v.operand)
        plan.launch_each(recompute, tokens * problem.heads, bindings, parameters)
