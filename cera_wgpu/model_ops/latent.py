"""Multi-head latent attention, over a cache that is never expanded to the heads' keys and values.

A head's key is K c and its value V c, for a token's latent c. Since q·(K c) is (K'q)·c, the query is
multiplied by K' instead, and V is applied once to the weighted sum of the latents.
"""

from dataclasses import dataclass
from math import e, log2

from cera_wgpu.formats.table import F32
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.cache import Heads
from cera_wgpu.kernels.latent import LatentAppend
from cera_wgpu.model_ops.batch import Batch
from cera_wgpu.model_ops.buffers import in_one_binding
from cera_wgpu.model_ops.rope import Rotation
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.latent import LatentProblem, attend
from cera_wgpu.planning.matmul import Options, multiply, spread
from cera_wgpu.planning.views import View
from cera_wgpu.tensor import Tensor


@dataclass(frozen=True)
class LatentLayer:
    """The settings of one layer's latent attention."""

    row: Heads  # of the cache: a latent, and then the rotated key that all heads share
    scale: float
    eps: float  # of the latent's norm
    fast: bool


def latent_attention(
    q: Tensor,
    compressed: Tensor,
    pages: Tensor,
    batch: Batch,
    layer: LatentLayer,
    *,
    rope: Rotation,
    norm: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    """Writes the batch's latents to their pages, and returns causal attention for its tokens.

    A row of `q` has each head's plain part, followed by the part that RoPE rotates. One of `compressed` has
    the latent before its RMS norm, and the key that RoPE rotates. `keys` has shape (heads, latent, plain
    part), and `values` (heads, value size, latent), in any formats.
    """
    operands = q, compressed, pages, batch.table, rope.turns, norm, keys, values
    result: Tensor = launch(_plan, operands, layer, batch.shape.depth)
    return result


def _plan(
    plan: Builder,
    q: View,
    compressed: View,
    cache: View,
    batch: View,
    turns: View,
    norm: View,
    keys: View,
    values: View,
    layer: LatentLayer,
    depth: int,
) -> View:
    tokens, (heads, rank, plain), pitch = q.shape[0], keys.shape, 8 * layer.row.octets
    out, append = plan.tensor(F32, (tokens, heads, values.shape[1])), LatentAppend(layer.row, rank)
    views = {"compressed": compressed, "cache": cache, "batch": batch, "turns": turns, "norm": norm}
    bindings = {name: in_one_binding(view) for name, view in views.items()}
    parameters = {"tokens": tokens, "length": tokens, "kv_heads": 1, "norm_base": norm.base, "eps": layer.eps}
    parameters |= {"compressed_base": compressed.base, "compressed_stride": compressed.strides[0]}
    parameters |= {"scale": layer.scale * log2(e), "out_base": 0, "out_size": rank, "out_stride0": 0}

    def project(target: View, x: View, stack: View) -> None:
        operands = spread(plan, target.swapped(0, 1), x.swapped(0, 1), [stack])
        multiply(plan, operands, Options(fast=layer.fast))

    q, most = in_one_binding(q).split(1, heads), max(plan.device.binding_bytes // (4 * tokens * pitch), 1)
    for first in range(0, heads, most):  # as many heads at a time as one binding holds the queries of
        count = min(most, heads - first)
        some, part = q.slice(1, first, first + count), (first, first + count)
        queries, mixed = (in_one_binding(plan.tensor(F32, (tokens, count, size))) for size in (pitch, rank))
        project(queries.slice(2, 0, rank), some.slice(2, 0, plain), keys.slice(0, *part))
        parts = 1 + ceil_div(count * append.end_pairs, append.threads)
        sizes = parameters | {
            "heads": count,
            "parts": parts,
            "out_stride1": rank,
            "out_stride2": count * rank,
        }
        sizes |= {"q_base": some.base + plain, "q_stride": q.strides[0], "q_head_stride": q.strides[1]}
        named = bindings | {"q": some, "queries": queries, "out": mixed}
        plan.launch(append, tokens * parts, named, sizes)
        attend(plan, LatentProblem(layer.row, rank, tokens, count, depth, layer.fast), named, sizes)
        project(out.slice(1, *part), mixed, values.slice(0, *part))
    return out.reshaped(tokens, heads * values.shape[1])
