"""Matmuls whose sums run through several shards, such as the dot product of two huge vectors."""

from dataclasses import replace

from cera_wgpu.formats.table import F32
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.matmul import Options, multiply, spread
from cera_wgpu.planning.views import View


def too_long(plan: Builder, view: View) -> bool:
    """Whether a sum along the last axis is taken in stretches. Blocks cannot be addressed from mid-row."""
    return not view.format.quantized and 4 * max(view.shape[-1:], default=0) > plan.device.binding_bytes


def _stretch(plan: Builder, out: View, x: View, w: View) -> int | None:
    """The length of the first stretch of the sum, or None to take it whole."""
    if too_long(plan, x) and too_long(plan, w):
        return plan.device.binding_bytes // 4
    if x.format.quantized or w.format.quantized or out.cut():
        return None
    for view, other in (x, w), (w, x):  # a transposed matrix in shards, which would otherwise be copied
        cut = view.cut()
        if cut and cut[0] == len(view.shape) - 1 and not other.cut():
            return cut[1]
    return None


def multiply_any(
    plan: Builder,
    out: View,
    x: View,
    w: View,
    options: Options,
    bias: View | None = None,
    residual: View | None = None,
) -> None:
    """out = act(x @ w.mT + bias) + residual. Each stretch of a long sum is the bias of the next."""
    while stretch := _stretch(plan, out, x, w):
        total, head = plan.tensor(F32, out.shape), [view.slice(-1, 0, stretch) for view in (x, w)]
        multiply(plan, spread(plan, total, head[0], head[1:], bias=bias), replace(options, activation=None))
        x, w = (view.slice(-1, stretch, view.shape[-1]) for view in (x, w))
        bias = total
    multiply(plan, spread(plan, out, x, [w], bias=bias, residual=residual), options)
