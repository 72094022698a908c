"""The launches that round x ahead of a matmul, to int8 or to f16, and may apply an RMS norm on the way."""

from dataclasses import dataclass

from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.helpers import RoundF16, RoundInt8
from cera_wgpu.kernels.matmul import Matmul
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import power_of_two, workgroup_size
from cera_wgpu.planning.views import View, addressing


@dataclass(frozen=True)
class Norm:
    weight: View
    eps: float

    @property
    def parameters(self) -> dict[str, int | float]:
        return {"norm_base": self.weight.base, "eps": self.eps}


def padded_k(kernel: Matmul, k: int) -> int:
    """The length of a patched row. Kernels with different tiles share it where they can."""
    step = max(kernel.tile[2], 256 if k > 256 or kernel.x.kind == "rotated" else 32) if kernel.tile else 1
    return ceil_div(k, step) * step


def _band(kernel: Matmul, k: int) -> int:
    """The vectors in 8 rows of a patched operand."""
    return padded_k(kernel, k) // (2 if kernel.x.kind == "rotated" else 1)


def patch_sizes(kernel: Matmul, k: int) -> dict[str, int]:
    return {"padded_k": padded_k(kernel, k), "band": _band(kernel, k)}


def patched_bytes(kernel: Matmul, view: View) -> int:
    k = view.shape[-1]
    return ceil_div(view.size // k, 8) * 16 * _band(kernel, k)


def largest_buffer(kernel: Matmul, x: View, w: View) -> int:
    """The bytes of the largest buffer that `rounded` and `weight_shifts` make."""
    k = x.shape[-1]
    if kernel.x.patched:
        derived = patched_bytes(kernel, w) if kernel.operands["w"].patched else 4 * w.size // k
        return max(patched_bytes(kernel, x), derived)
    return 4 * w.size // k if kernel.arithmetic == "f16" else x.size * kernel.x.prepared


def parameters_of(kernel: Matmul, x: View, norm: Norm | None) -> dict[str, int | float]:
    """Those of a launch that prepares x, or a weight, for the kernel."""
    sizes = {"m": x.shape[-2], "k": x.shape[-1], "x_row_stride": x.strides[-2], "x_k_stride": x.strides[-1]}
    sizes |= patch_sizes(kernel, x.shape[-1])
    return {**sizes, **addressing({"x": x}, len(x.shape) - 2), **(norm.parameters if norm else {})}


def rounded(plan: Builder, kernel: Matmul, x: View, norm: Norm | None) -> dict[str, int]:
    """Rounds x of shape (batch..., m, k) as the kernel wants it. Returns the kernel's bindings for it."""
    k, axes = x.shape[-1], len(x.shape) - 2
    rows, parameters = x.size // k, parameters_of(kernel, x, norm)
    inputs = {"x": x, "norm": norm.weight} if norm else {"x": x}
    if kernel.x.kind == "int8":
        values, scales = plan.scratch(x.size), plan.scratch(x.size // 4)
        width = workgroup_size(plan, 256) if norm else 64
        rounder = RoundInt8(x=x.operand, batch_axes=axes, width=width, norm=norm is not None)
        groups = rows if norm else ceil_div(x.size // 32, rounder.threads)
        parameters["count"] = x.size // 32
        plan.launch(rounder, groups, {**inputs, "bytes": values, "scales": scales}, parameters)
        return {"x": values, "x_scales": scales}
    values, shifts = plan.scratch(patched_bytes(kernel, x)), plan.scratch(4 * rows)
    if rows > 1024:  # a thread keeps 16 values, and none should idle
        width = workgroup_size(plan, min(max(power_of_two(ceil_div(k, 16)), 32), 256))
    else:  # with few rows, only wide workgroups keep enough loads in flight
        width = workgroup_size(plan, 1024 if rows <= 128 and k > 4096 and not norm else 256)
    converter = RoundF16(x=x.operand, batch_axes=axes, convert=True, width=width, norm=norm is not None)
    plan.launch(converter, rows, {**inputs, "shifts": shifts, "out": values}, parameters)
    return {"x": values, "x_shifts": shifts}


def weight_shifts(plan: Builder, kernel: Matmul, w: View, constant: bool) -> int:
    """The buffer of the power of two for each row of w. That of a constant input is worked out only once."""
    rows = w.size // w.shape[-1]
    shifts = plan.scratch(4 * rows)
    width = workgroup_size(plan, 128)
    measure = RoundF16(x=w.operand, batch_axes=len(w.shape) - 2, convert=False, width=width)
    memo = (w.slot, shifts) if constant and plan.is_input(w) else None
    plan.launch(measure, rows, {"x": w, "shifts": shifts}, parameters_of(kernel, w, None), memo=memo)
    return shifts
