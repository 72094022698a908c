"""Causal grouped-query attention over a KV cache."""

from functools import partial
from math import prod

from cera_wgpu.errors import FormatError, ShapeError
from cera_wgpu.formats.table import F32
from cera_wgpu.kernels.attention import Append, Heads
from cera_wgpu.nn.cache import KVCache
from cera_wgpu.nn.checks import amount, count, in_one_binding, tokens_in
from cera_wgpu.nn.rope import Rope
from cera_wgpu.ops import checks
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.attention import attend
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import as_f32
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
    """Writes k and v at the cache's position, and lets each query attend to every token up to its own.

    q, k and v are (tokens, heads, head_size) or (tokens, heads * head_size), and the result is shaped like q.
    Without k and v, q holds all three side by side, as one product gives them. `gains`, of shape
    (2, head_size), applies an RMS norm to the heads of q and of k, and then `rope` rotates them.
    """
    if not isinstance(cache, KVCache) or not isinstance(rope, Rope | None):
        raise FormatError(f"attention needs a KVCache and a Rope or None, got {type(cache)} and {type(rope)}")
    heads = cache._heads
    if count("layer", layer, 0) >= len(cache._layers):
        raise ShapeError(f"layer {layer} is out of range for a cache of {len(cache._layers)} layers")
    if rope and rope._head_size != heads.size:
        raise ShapeError(
            f"the RoPE is for heads of {rope._head_size}, and the cache for heads of {heads.size}"
        )
    effect(partial(cache._check_room, tokens_in(q)))
    operands = q, k, v, gains, rope and rope._turns, cache._layers[layer], cache._position
    numbers = amount("eps", eps), heads.size**-0.5 if scale is None else amount("scale", scale)
    result: Tensor = launch(
        _plan, operands, heads, cache._kv_heads, cache.context, rope and rope._pairing, *numbers
    )
    return result


def _plan(
    plan: Builder,
    q: View,
    k: View | None,
    v: View | None,
    gains: View | None,
    turns: View | None,
    cache: View,
    position: View,
    heads: Heads,
    kv_heads: int,
    context: int,
    pairing: str | None,
    eps: float,
    scale: float,
) -> View:
    views = _separated(plan, q, k, v, heads.size, kv_heads)
    tokens, count, _ = views["q"].shape
    out = plan.tensor(F32, (tokens, count, heads.size) if len(q.shape) == 3 else (tokens, count * heads.size))
    bindings: dict[str, View | int] = {
        **views,
        "cache": cache,
        "position": position,
        "out": in_one_binding(out),
    }
    bindings["queries"] = plan.scratch(4 * tokens * count * heads.padded)
    if turns:
        bindings["turns"] = in_one_binding(turns)
    if gains:
        checks.floats(gains=gains)
        if gains.shape != (2, heads.size):
            raise ShapeError(f"gains must have shape {(2, heads.size)}, for q and for k, got {gains.shape}")
        bindings["gains"] = as_f32(plan, gains)
    sizes = {"heads": count, "kv_heads": kv_heads, "context": context}
    parameters: dict[str, int | float] = {**sizes, "eps": eps, "scale": scale}
    for name, view in views.items():
        parameters |= {f"{name}_base": view.base, f"{name}_stride": view.strides[0]}
    if tokens:
        plan.launch(
            Append(heads, pairing, gains is not None), tokens * (count + 2 * kv_heads), bindings, parameters
        )
        attend(plan, heads, tokens, bindings, sizes)
    return out


def _separated(
    plan: Builder, q: View, k: View | None, v: View | None, size: int, kv_heads: int
) -> dict[str, View]:
    """q, k and v as f32 views of shape (tokens, heads, size)."""

    def by_head(name: str, view: View | None) -> View:
        checks.floats(**{name: view})
        assert view
        if len(view.shape) not in (2, 3) or view.shape[2:] not in ((), (size,)) or view.shape[-1] % size:
            raise ShapeError(
                f"{name} needs shape (tokens, heads, {size}) or (tokens, heads * {size}), got {view.shape}"
            )
        return in_one_binding(as_f32(plan, view)).reshaped(view.shape[0], prod(view.shape[1:]) // size, size)

    views = {"q": by_head("q", q)}
    if k is None and v is None:
        ends = [0, *(max(views["q"].shape[1] - later * kv_heads, 0) for later in (2, 1, 0))]
        views = {name: views["q"].slice(1, *ends[i : i + 2]) for i, name in enumerate("qkv")}
    else:
        views |= {"k": by_head("k", k), "v": by_head("v", v)}
    tokens, count, _ = views["q"].shape
    if not count or count % kv_heads or {views["k"].shape, views["v"].shape} != {(tokens, kv_heads, size)}:
        shapes = ", ".join(f"{name} {view.shape}" for name, view in views.items())
        raise ShapeError(
            f"k and v need q's tokens and {kv_heads} heads, and q a multiple of that; got {shapes}"
        )
    return views
