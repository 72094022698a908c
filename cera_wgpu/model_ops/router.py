"""The norm before a block of experts and the router's logits, which for few tokens are one dispatch."""

from cera_wgpu.formats.table import BF16, F32
from cera_wgpu.kernels.low_rank import RouterLogits
from cera_wgpu.model_ops.fused import check_norm
from cera_wgpu.model_ops.low_rank import shrink_for
from cera_wgpu.ops.launch import launch
from cera_wgpu.ops.linear import plan_linear
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import as_f32
from cera_wgpu.planning.rows import rms_norm
from cera_wgpu.planning.views import View
from cera_wgpu.tensor import Tensor

# Each token reads the router's matrix again. That pays for a few, and for more while it is little for a core.
FEW_TOKENS, MOST_TOKENS, READS_A_CORE = 4, 32, 1 << 16


def normed_logits(
    x: Tensor, norm: Tensor, w: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Returns n = rms_norm(x, norm) and n @ w.T + bias, in exact precision. x and w are matrices."""
    result: tuple[Tensor, Tensor] = launch(_plan, (x, norm, w, bias), eps)
    return result


def _plan(plan: Builder, x: View, norm: View, w: View, bias: View | None, eps: float) -> tuple[View, View]:
    check_norm(x, norm)
    (m, k), experts = x.shape, w.shape[0]
    plain = w.format in (F32, BF16) and w.contiguous and not w.offset and not w.cut() and not x.cut()
    most = min(max(READS_A_CORE * plan.device.full_grid // w.size, FEW_TOKENS), MOST_TOKENS)
    if plain and 0 < m <= most and k % 4 == 0:
        shrink = shrink_for(plan, m, experts, k, w.format, several=False, norm=True)
        if experts % shrink.ranks == 0:
            normed, logits = plan.tensor(F32, (m, k)), plan.tensor(F32, (m, experts))
            inputs = {"x": x, "norm": norm} | ({"bias": bias} if bias else {})
            plan.launch(
                RouterLogits(**vars(shrink), biased=bias is not None),
                m * experts // shrink.ranks,
                {name: as_f32(plan, view) for name, view in inputs.items()}
                | {"a": w, "normed": normed, "out": logits},
                {"m": m, "k": k, "rank": experts, "eps": float(eps)},
                work=16 * m * experts * k,
            )
            return normed, logits
    normed = rms_norm(plan, x, norm, eps)
    return normed, plan_linear(plan, normed, w, bias, None, None, False)
