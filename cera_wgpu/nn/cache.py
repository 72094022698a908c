"""The KV cache of a single sequence."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import DeviceError, FormatError, LimitError, ShapeError
from cera_wgpu.formats.table import F16, F32, I32, lookup
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.cache import LARGEST_HEAD, PAGE, Advance, Heads
from cera_wgpu.model_ops.batch import FEW_TOKENS
from cera_wgpu.model_ops.buffers import mutable, overwrite
from cera_wgpu.model_ops.paged import check_cache_size
from cera_wgpu.nn.checks import count
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.views import View
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.executor import effect, recorder
from cera_wgpu.tensor import array, resolve_device

LONGEST_CONTEXT = 1 << 19


class KVCache:
    """The keys and values of up to `context` tokens, for each layer, in "f32" or "f16".

    "f16" takes half the memory, and turns a key or value past ±65504 into NaN.

    `attention` writes new tokens at the cache's position, and `advance` moves that on once every layer has
    them. Kernels read the position from the device, so one compiled step serves every position.
    """

    def __init__(
        self,
        kv_heads: int,
        head_size: int,
        context: int,
        *,
        layers: int = 1,
        dtype: str = "f32",
        device: Device | None = None,
    ) -> None:
        if lookup(dtype) not in (F16, F32):
            raise FormatError(f"a KV cache is 'f16' or 'f32', got {dtype!r}")
        self.heads = Heads(count("head_size", head_size), lookup(dtype).name)
        kv_heads, context = count("kv_heads", kv_heads), count("context", context)
        self.kv_heads, self._context = kv_heads, context
        device = resolve_device(device)
        if head_size > LARGEST_HEAD or context > LONGEST_CONTEXT:
            raise LimitError(
                f"a KV cache takes a head size up to {LARGEST_HEAD} and a context up to {LONGEST_CONTEXT}, "
                f"got {head_size} and {context}"
            )
        check_cache_size(device, self.heads, kv_heads, context, step=1)
        words = context * self.heads.token_bytes(kv_heads) // 4
        self.layers = [mutable(device, I32, words) for _ in range(count("layers", layers))]
        # A Batch's table for the next few tokens. The pages follow each other, so token i lies in slot i.
        self.table = array(np.append(_next_tokens(0), np.arange(ceil_div(context, PAGE))), device=device)
        self._length = 0

    @property
    def length(self) -> int:
        """This is the number of tokens that the cache holds."""
        return self._length

    @property
    def context(self) -> int:
        """This is the number of tokens that the cache has room for."""
        return self._context

    def advance(self, tokens: int) -> None:
        """Keeps the first `tokens` of those that `attention` last wrote."""
        tokens = count("tokens", tokens, 0)
        effect(partial(self._count, tokens))
        launch(_plan_advance, (self.table,), tokens)

    def truncate(self, length: int = 0) -> None:
        """Forgets all but the first `length` tokens."""
        if recorder.get():
            raise DeviceError("a KV cache cannot be truncated inside a compiled function")
        if count("length", length, 0) > self._length:
            raise ShapeError(f"cannot truncate a cache of {self._length} tokens to {length}")
        overwrite(self.table, _next_tokens(length).data)
        self._length = int(length)

    def check_room(self, tokens: int) -> None:
        """Raises unless so many more tokens fit."""
        if self._length + tokens > self._context:
            raise LimitError(
                f"{tokens} tokens after {self._length} exceed the cache's context of {self._context}"
            )

    def _count(self, tokens: int) -> Callable[[], None]:
        self.check_room(tokens)
        undo = partial(setattr, self, "_length", self._length)
        self._length += tokens
        return undo


def _next_tokens(length: int) -> NDArray[np.int32]:
    return np.array([(length + i, 4 * FEW_TOKENS, 0, 0) for i in range(FEW_TOKENS)], np.int32).ravel()


def _plan_advance(plan: Builder, table: View, tokens: int) -> None:
    plan.launch_each(Advance(), FEW_TOKENS, {"batch": table}, {"tokens": tokens})
