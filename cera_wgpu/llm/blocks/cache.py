"""The state that a model's layers keep about past tokens."""

from typing import NamedTuple

from cera_wgpu.formats.table import F32
from cera_wgpu.kernels.cache import PAGE, Heads
from cera_wgpu.model_ops.buffers import mutable
from cera_wgpu.model_ops.paged import check_cache_size, new_pages
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Tensor


class _Layer(NamedTuple):
    heads: Heads
    kv_heads: int
    slides: bool


class Cache:
    """Each layer declares its state here as it is built: pages, a window of pages, or a recurrent state.

    A page, a window page or a slot has the same number in every layer. Without `window_pages`, the window
    layers have ordinary pages.
    """

    def __init__(
        self, device: Device, dtype: str, pages: int = 1, window_pages: int = 0, slots: int = 1
    ) -> None:
        self.device, self.dtype = device, dtype
        self._pages, self._window_pages, self._slots = pages, window_pages, slots
        self.layers: list[Tensor] = []
        self.window_layers: list[Tensor] = []
        self.window = 0  # the largest
        self.state_sizes: list[int] = []  # the bytes of one slot, for each recurrent state
        self.short_context = 0  # of a LongRope
        self._shapes: list[_Layer] = []

    def paged(self, heads: Heads, kv_heads: int, window: int | None) -> Tensor:
        """Returns pages for the keys and values of every token, or of those in the window."""
        self._shapes.append(_Layer(heads, kv_heads, bool(window)))
        self.window = max(self.window, window or 0)
        count = self._window_pages if window else 0
        pages = new_pages(self.device, heads, kv_heads, count or self._pages)
        (self.window_layers if count else self.layers).append(pages)
        return pages

    def recurrent(self, size: int) -> Tensor:
        """Returns a row of `size` floats for each slot."""
        self.state_sizes.append(4 * size)
        return mutable(self.device, F32, self._slots, size)

    @property
    def token_bytes(self) -> int:
        """The size of one token's keys and values in all layers."""
        return sum(layer.heads.token_bytes(layer.kv_heads) for layer in self._shapes)

    def check(self, context: int, window_pages: int) -> None:
        """Raises if the device cannot hold the same layers for this many tokens."""
        for heads, kv_heads, slides in self._shapes:
            check_cache_size(self.device, heads, kv_heads, slides * window_pages * PAGE or context)
