"""Attention over a pool of pages, for the sequences of a Batch."""

from dataclasses import replace
from typing import Literal

from cera_wgpu.errors import LimitError
from cera_wgpu.formats.table import F32, I32
from cera_wgpu.kernels.cache import PAGE, CopyRows, Heads, Preparation, TokenStates
from cera_wgpu.model_ops.batch import Batch
from cera_wgpu.model_ops.buffers import in_one_binding, mutable
from cera_wgpu.model_ops.rope import Rotation
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.attention import AttentionLayer, BatchShape, append_and_attend
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import as_f32
from cera_wgpu.planning.views import View
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Tensor


def check_cache_size(device: Device, heads: Heads, kv_heads: int, context: int, step: int = PAGE) -> None:
    """Refuses a layer's cache that exceeds one binding. It grows by `step` tokens."""
    size, room = heads.token_bytes(kv_heads), device.profile.binding_bytes
    if context > (most := room // (size * step) * step):
        raise LimitError(
            f"a layer's KV cache for a context of {context} takes {size * context} bytes, and one binding of "
            f"this device holds {room}; use a context of {most} or less"
        )


def new_pages(device: Device, heads: Heads, kv_heads: int, pages: int) -> Tensor:
    """Returns one layer's cache, with a row for each page."""
    return mutable(device, I32, pages, PAGE * heads.token_bytes(kv_heads) // 4)


def paged_attention(
    qkv: Tensor,
    pages: Tensor,
    batch: Batch,
    layer: AttentionLayer,
    *,
    rope: Rotation | None = None,
    norm: Tensor | None = None,
    sinks: Tensor | None = None,
    value_norm: bool = False,
    given: Literal["qkv", "qk", "q"] = "qkv",
) -> Tensor:
    """Writes the batch's keys and values to their pages, and returns causal attention for its tokens.

    A row of `qkv` holds a token's heads of q, k and v side by side. `norm`, of shape (2, head size), has the
    weights of an RMS norm of q and of k. `sinks` has a score for each head, which competes with its keys.
    `value_norm` and `given` are those of Preparation.
    """
    table = batch.window_table if layer.window else batch.table
    operands = qkv, pages, table, rope and rope.turns, norm, sinks
    pairing, rotary = (rope.pairing, rope.size) if rope else (None, 0)
    sections = rope.sections if rope and batch.shape.images else ()
    preparation = Preparation(norm is not None, pairing, rotary, batch.offsets, value_norm, given, sections)
    if layer.growth:
        preparation = replace(preparation, growing=True)
    result: Tensor = launch(_plan, operands, layer, batch.shape, preparation)
    return result


def _plan(
    plan: Builder,
    qkv: View,
    cache: View,
    batch: View,
    turns: View | None,
    norm: View | None,
    sinks: View | None,
    layer: AttentionLayer,
    shape: BatchShape,
    preparation: Preparation,
) -> View:
    named = {"qkv": qkv, "cache": cache, "batch": batch, "turns": turns, "norm": norm, "sinks": sinks}
    views = {name: in_one_binding(view) for name, view in named.items() if view}
    return append_and_attend(plan, views, layer, shape, preparation)


def store_states(pages: Tensor, batch: Batch, states: Tensor) -> None:
    """Keeps a row of `states` for each of the batch's tokens, in f16."""
    launch(_plan_store, (pages, batch.table, states))


def states_before(pages: Tensor, batch: Batch) -> Tensor:
    """Returns for each of the batch's tokens what was kept for the one before it, or zeros."""
    result: Tensor = launch(_plan_before, (pages, batch.table), batch.shape.tokens)
    return result


def _plan_store(plan: Builder, pages: View, batch: View, states: View) -> None:
    _move_states(plan, pages, batch, as_f32(plan, states), store=True)


def _plan_before(plan: Builder, pages: View, batch: View, tokens: int) -> View:
    _move_states(
        plan, pages, batch, out := plan.tensor(F32, (tokens, 2 * pages.shape[1] // PAGE)), store=False
    )
    return out


def _move_states(plan: Builder, pages: View, batch: View, rows: View, store: bool) -> None:
    bindings = {"pages": in_one_binding(pages), "batch": batch, "rows": in_one_binding(rows)}
    sizes = {"tokens": rows.shape[0], "pairs": rows.shape[1] // 2}
    plan.launch_each(TokenStates(store), rows.size // 2, bindings, sizes)


def copy_rows(table: Tensor, pairs: Tensor) -> None:
    """Copies rows of a mutable matrix. `pairs` has a (source, target) for each copy, and no row is both."""
    launch(_plan_copy, (table, pairs))


def _plan_copy(plan: Builder, table: View, pairs: View) -> None:
    width = table.strides[0] // 4
    plan.launch_each(CopyRows(), pairs.shape[0] * width, {"table": table, "pairs": pairs}, {"width": width})
