"""The state that a model's layers keep about past tokens."""

from cera_wgpu.errors import LimitError
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.cache import LARGEST_HEAD, PAGE, Heads
from cera_wgpu.nn.paged import check_cache_size, new_pages
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Tensor


class Cache:
    """Each layer declares its state here as it is built. A page has the same number in every layer."""

    def __init__(self, device: Device, dtype: str, context: int) -> None:
        self.device, self.dtype, self.pages = device, dtype, ceil_div(context, PAGE)
        self.layers: list[Tensor] = []
        self._shapes: list[tuple[Heads, int]] = []

    def paged(self, head_size: int, kv_heads: int) -> tuple[Tensor, Heads]:
        """Returns pages for the keys and values of every token, and how they store a head."""
        if head_size > LARGEST_HEAD:
            raise LimitError(f"attention takes a head size up to {LARGEST_HEAD}, got {head_size}")
        self._shapes.append((heads := Heads(head_size, self.dtype), kv_heads))
        self.layers.append(new_pages(self.device, heads, kv_heads, self.pages))
        return self.layers[-1], heads

    @property
    def token_bytes(self) -> int:
        """The size of one token's state in all layers."""
        return sum(heads.token_bytes(kv_heads) for heads, kv_heads in self._shapes)

    def check(self, context: int) -> None:
        """Raises if the device cannot hold the same layers for this many tokens."""
        for heads, kv_heads in self._shapes:
            check_cache_size(self.device, heads, kv_heads, context)
