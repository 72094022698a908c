"""Causal grouped-query attention over a KV cache."""

from functools import partial
from itertools import accumulate
from math import prod

from cera_wgpu.errors import FormatError, ShapeError
from cera_wgpu.formats.table import F32, I32
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.cache import PAGE, Describe, Preparation
from cera_wgpu.model_ops.batch import FEW_TOKENS
from cera_wgpu.model_ops.buffers import in_one_binding
from cera_wgpu.nn.cache import KVCache
from cera_wgpu.nn.checks import amount, count, tokens_in
from cera_wgpu.nn.rope import Rope
from cera_wgpu.ops import checks
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.attention import AttentionLayer, BatchShape, append_and_attend
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import as_f32, in_fewest_shards, map_into
from cera_wgpu.planning.views import View
from cera_wgpu.runtime.executor import effect
from cera_wgpu.tensor import Operand, Tensor


def attention(
    cache: KVCache,
    q: Operand,
    k: "Operand | None" = None,
    v: "Operand | None" = None,
    *,
    layer: int = 0,
    rope: Rope | None = None,
    gains: "Operand | None" = None,
    eps: float = 1e-5,
    scale: float | None = None,
) -> Tensor:
    """Writes k and v at the cache's position, and returns each query's attention to the tokens up to its own.

    q, k and v are (tokens, heads, head_size) or (tokens, heads * head_size), and the result is shaped like q.
    Without k and v, q holds all three side by side, as one matmul gives them. `gains`, of shape
    (2, head_size), applies an RMS norm to the heads of q and of k, and then `rope` rotates them.
    """
    if not isinstance(cache, KVCache) or not isinstance(rope, Rope | None):
        raise FormatError(f"attention needs a KVCache and a Rope or None, got {type(cache)} and {type(rope)}")
    heads = cache.heads
    if count("layer", layer, 0) >= len(cache.layers):
        raise ShapeError(f"layer {layer} is out of range for a cache of {len(cache.layers)} layers")
    if rope and rope.size != heads.size:
        raise ShapeError(f"the RoPE is for heads of {rope.size}, and the cache for heads of {heads.size}")
    effect(partial(cache.check_room, tokens_in(q)))
    operands = q, k, v, gains, rope and rope.turns, cache.layers[layer], cache.table
    scale = heads.size**-0.5 if scale is None else amount("scale", scale)
    settings = AttentionLayer(heads, cache.kv_heads, scale, amount("eps", eps))
    preparation = Preparation(gains is not None, rope.pairing if rope else None, heads.size if rope else 0)
    result: Tensor = launch(_plan, operands, settings, preparation, cache.context)
    return result


def _plan(
    plan: Builder,
    q: View,
    k: View | None,
    v: View | None,
    gains: View | None,
    turns: View | None,
    cache: View,
    table: View,
    layer: AttentionLayer,
    preparation: Preparation,
    context: int,
) -> View:
    size = layer.heads.size
    views = {"qkv": _side_by_side(plan, q, k, v, size, layer.kv_heads), "cache": cache, "batch": table}
    if turns:
        views["turns"] = turns
    if gains:
        checks.floats(gains=gains)
        if gains.shape != (2, size):
            raise ShapeError(f"gains must have shape {(2, size)}, for q and for k, got {gains.shape}")
        views["norm"] = as_f32(plan, in_fewest_shards(plan, gains), any_base=True)
    views = {name: in_one_binding(view) for name, view in views.items()}
    tokens = q.shape[0]
    singles = tokens if tokens <= FEW_TOKENS else 0
    if tokens > FEW_TOKENS:  # which is all that the cache's own table describes
        vectors = tokens + 1 + ceil_div(context, 4 * PAGE)
        views["batch"] = plan.tensor(I32, (4 * vectors,))
        plan.launch_each(Describe(), vectors, {"next": table, "batch": views["batch"]}, {"tokens": tokens})
    shape = BatchShape(tokens, singles, int(not singles), context, tokens == 1)
    out = append_and_attend(plan, views, layer, shape, preparation)
    return out.reshaped(tokens, out.shape[1] // size, size) if len(q.shape) == 3 else out


def _side_by_side(plan: Builder, q: View, k: View | None, v: View | None, size: int, kv_heads: int) -> View:
    """Checks the shapes, and returns an f32 matrix whose rows hold the heads of q, k and v."""
    given = {"q": q} if k is None and v is None else {"q": q, "k": k, "v": v}
    checks.floats(**given)
    views = {name: view for name, view in given.items() if view}
    for name, view in views.items():
        if len(view.shape) not in (2, 3) or view.shape[2:] not in ((), (size,)) or view.shape[-1] % size:
            raise ShapeError(
                f"{name} needs shape (tokens, heads, {size}) or (tokens, heads * {size}), got {view.shape}"
            )
    tokens, widths = q.shape[0], [prod(view.shape[1:]) for view in views.values()]
    heads = sum(widths) // size - 2 * kv_heads
    others = {(view.shape[0], prod(view.shape[1:])) for view in (k, v) if view}
    if heads < 1 or heads % kv_heads or others - {(tokens, kv_heads * size)}:
        shapes = ", ".join(f"{name} {view.shape}" for name, view in views.items())
        raise ShapeError(
            f"k and v need q's tokens and {kv_heads} heads, and q a multiple of that; got {shapes}"
        )
    if len(views) == 1:
        return as_f32(plan, in_fewest_shards(plan, q), any_base=True).reshaped(tokens, widths[0])
    qkv = plan.tensor(F32, (tokens, sum(widths)))
    for view, end, width in zip(views.values(), accumulate(widths), widths):
        columns = qkv.slice(1, end - width, end)
        map_into(plan, "convert", columns.split(1, view.shape[1]) if view.shape[2:] else columns, view)
    return qkv
