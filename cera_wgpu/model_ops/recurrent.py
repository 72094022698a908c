"""Layers whose memory of past tokens has a fixed size: a row of a mutable matrix, which a Batch names."""

from math import gcd

from cera_wgpu.formats.table import F32
from cera_wgpu.kernels.layers import DeltaRule, GatedNorm, SelectiveScan, ShortConv
from cera_wgpu.model_ops.batch import Batch
from cera_wgpu.model_ops.buffers import in_one_binding
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.registers import fitted
from cera_wgpu.planning.views import View
from cera_wgpu.runtime.capabilities import DeviceProfile
from cera_wgpu.tensor import Tensor


def short_conv(
    x: Tensor, weight: Tensor, state: Tensor, batch: Batch, *, gated: bool, bias: Tensor | None = None
) -> Tensor:
    """Returns silu(conv(x)), or if `gated`, c * conv(b * x) of rows that hold b, c and x side by side.

    `weight` is (channels, taps) in f32, and a row of `state` has (taps - 1) * channels elements.
    """
    result: Tensor = launch(_plan_conv, (x, weight, bias, state, batch.slots), gated)
    return result


def gated_delta_rule(
    qkv: Tensor,
    gates: Tensor,
    rates: Tensor,
    norm: Tensor,
    state: Tensor,
    batch: Batch,
    *,
    key_heads: int,
    eps: float,
) -> Tensor:
    """Returns rms_norm(y, norm) * silu(z) for each value head's y. Value head h uses key head h % key_heads.

    templates/recurrent/delta_rule.wgsl describes the operands. `state` has a matrix of the key's size by the
    value's for each value head.
    """
    operands, spans = (qkv, gates, rates, norm, state, batch.slots), batch.shape.singles + batch.shape.chunks
    result: Tensor = launch(_plan_delta, operands, spans, key_heads, eps)
    return result


def selective_scan(
    mixed: Tensor,
    projected: Tensor,
    rates: Tensor,
    state: Tensor,
    batch: Batch,
    *,
    head_size: int,
    groups: int,
) -> Tensor:
    """Returns Mamba-2's y * silu(z). The heads form `groups` runs, each of which shares B and C.

    templates/recurrent/selective_scan.wgsl describes the operands. The steps are the last columns of
    `projected`, and `state` has a matrix of the state's size by the head's for each head.
    """
    operands, spans = (mixed, projected, rates, state, batch.slots), batch.shape.singles + batch.shape.chunks
    result: Tensor = launch(_plan_scan, operands, spans, batch.shape.apart, head_size, groups)
    return result


def _plan_conv(
    plan: Builder, x: View, weight: View, bias: View | None, state: View, slots: View, gated: bool
) -> View:
    channels, taps = weight.shape
    out = plan.tensor(F32, (x.shape[0], channels))
    views = {"x": x, "weight": weight, "state": state, "slots": slots, "out": out}
    views |= {"bias": bias} if bias else {}
    parameters = {"channels": channels, "tokens": x.shape[0], "state_stride": state.strides[0]}
    parameters |= {"x_base": x.base, "x_stride": x.strides[0], "weight_base": weight.base}
    bindings = {name: in_one_binding(view) for name, view in views.items()}
    plan.launch_each(
        ShortConv(taps=taps, gated=gated, biased=bias is not None), out.size, bindings, parameters
    )
    return out


def _plan_delta(
    plan: Builder,
    qkv: View,
    gates: View,
    rates: View,
    norm: View,
    state: View,
    slots: View,
    spans: int,
    key_heads: int,
    eps: float,
) -> View:
    tokens, heads, value_size = qkv.shape[0], rates.size // 2, norm.size
    kernel = _delta_kernel(state.shape[1] // (heads * value_size), value_size, plan.device)
    y, out = (in_one_binding(plan.tensor(F32, (tokens, heads * value_size))) for _ in range(2))
    views = {"qkv": qkv, "gates": gates, "rates": rates, "weight": norm, "state": state, "slots": slots}
    bindings = {name: in_one_binding(view) for name, view in views.items()}
    parameters = {"tokens": tokens, "heads": heads, "key_heads": key_heads, "eps": eps}
    parameters |= {"qkv_stride": qkv.strides[0], "gates_base": gates.base, "gates_stride": gates.strides[0]}
    groups, work = spans * heads * kernel.groups_a_head, 4 * tokens * state.shape[1]
    plan.launch(kernel, groups, bindings | {"out": y}, parameters, work=work)
    plan.launch(GatedNorm(size=value_size), tokens * heads, bindings | {"y": y, "out": out}, parameters)
    return out


def _delta_kernel(key_size: int, value_size: int, device: DeviceProfile) -> DeltaRule:
    parts = gcd(key_size // 4, 4)
    kernels = (DeltaRule(key_size=key_size, value_size=value_size, parts=parts, tokens=n) for n in (8, 4))
    return next(fitted(kernels, lambda kernel: kernel.fits(device), device))


def _plan_scan(
    plan: Builder,
    mixed: View,
    projected: View,
    rates: View,
    state: View,
    slots: View,
    spans: int,
    apart: bool,
    head_size: int,
    groups: int,
) -> View:
    tokens, heads = mixed.shape[0], rates.size // 3
    kernel = _scan_kernel(state.shape[1] // (heads * head_size), head_size, apart, plan.device)
    out = plan.tensor(F32, (tokens, heads * head_size))
    views = {
        "mixed": mixed,
        "projected": projected,
        "rates": rates,
        "state": state,
        "slots": slots,
        "out": out,
    }
    parameters = {"tokens": tokens, "heads": heads, "head_groups": groups, "mixed_stride": mixed.strides[0]}
    parameters |= {"projected_base": projected.base, "projected_stride": projected.strides[0]}
    parameters |= {"mixed_base": mixed.base, "steps_column": projected.shape[1] - heads}
    bindings, work = {name: in_one_binding(view) for name, view in views.items()}, 3 * tokens * state.shape[1]
    plan.launch(kernel, spans * heads * kernel.groups_a_head, bindings, parameters, work=work)
    return out


def _scan_kernel(state_size: int, head_size: int, apart: bool, device: DeviceProfile) -> SelectiveScan:
    """Decoding moves only the states, so its small tile lets many workgroups share a core."""
    kernels = [
        SelectiveScan(state_size, head_size, parts=gcd(state_size // 4, parts), tokens=1 if apart else tokens)
        for parts, tokens in ((8, 8), (4, 8), (4, 4))
    ]
    return next((kernel for kernel in kernels if kernel.fits(device)), kernels[-1])
