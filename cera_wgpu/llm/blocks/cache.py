"""The state that a model's layers keep about past tokens."""

from collections.abc import Container, Mapping
from typing import NamedTuple
from weakref import WeakSet

from cera_wgpu.formats.storage import lay_out
from cera_wgpu.formats.table import F32, I32, Format
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.cache import PAGE, Heads
from cera_wgpu.runtime.ahead import placeholder
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.footprints import DAWN_SHARED_BYTES
from cera_wgpu.runtime.steps import Steps
from cera_wgpu.tensor import Tensor

FIRST_ROWS = 8
SMALL_BYTES = 64 << 20  # below which a kind of cache grows fourfold, and not twofold
_caches: "WeakSet[Cache]" = WeakSet()


class Table(NamedTuple):
    """One layer's state, with a row for each page or slot. Its buffer has only the rows used so far."""

    layer: int
    kind: str  # "pages", "window_pages" or "slots", as in Limits
    row_bytes: int
    tensor: Tensor


class Cache:
    """Each layer declares its state here as it is built: pages, a window of pages, or a recurrent state.

    `counts` has the most rows of each kind. Without "window_pages", the window layers have ordinary pages.
    Only the given `layers` get memory.
    """

    def __init__(self, device: Device, dtype: str, counts: Mapping[str, int], layers: Container[int]) -> None:
        self.device, self.dtype, self._counts, self._layers = device, dtype, counts, layers
        self.tables: list[Table] = []
        self.rows = {kind: _size_for(FIRST_ROWS, count) for kind, count in counts.items() if count}
        self.window = 0  # the largest
        self.whole_images = False  # the model's tower wants an image's tokens to see each other
        self.short_context = 0  # of a LongRope
        self.shared: list[range] = []  # of layers, where the last one reads the first one's pages
        _caches.add(self)

    def paged(self, layer: int, heads: Heads, kv_heads: int, window: int | None) -> Tensor:
        """Returns pages for the keys and values of every token, or of those in the window."""
        self.window = max(self.window, window or 0)
        kind = "window_pages" if window and self._counts["window_pages"] else "pages"
        return self._table(layer, kind, I32, PAGE * heads.token_bytes(kv_heads) // 4)

    def latent(self, layer: int, row: Heads) -> Tensor:
        """Returns pages with one row for every token, which serves as both keys and values."""
        return self._table(layer, "pages", I32, PAGE * row.token_bytes(1) // 8)

    def states(self, layer: int, width: int) -> Tensor:
        """Returns pages with a vector in f16 for every token."""
        return self._table(layer, "pages", I32, PAGE * width // 2)

    def share(self, layer: int, pages: Tensor) -> Tensor:
        """Notes that a layer reads an earlier one's pages, so the two must be on one device."""
        self.shared += [range(table.layer, layer + 1) for table in self.tables if table.tensor is pages]
        return pages

    def recurrent(self, layer: int, size: int) -> Tensor:
        """Returns a row of `size` floats for each slot."""
        return self._table(layer, "slots", F32, size)

    def _table(self, layer: int, kind: str, format: Format, size: int) -> Tensor:
        layout = lay_out(format, (self._counts[kind], size), self.device.profile.binding_bytes)
        if layer in self._layers:
            # Dawn would keep the memory of a smaller buffer once the table has outgrown it.
            least = DAWN_SHARED_BYTES * (self.device.route == "dawn" and not self.device.profile.cpu)
            rows = max(self.rows[kind], _size_for(ceil_div(least, 4 * size), self._counts[kind]))
            shards = [self.device.executor.allocate(rows * 4 * size, reusable=False)]
        else:
            shards = [placeholder(nbytes) for nbytes in layout.shard_bytes()]
        self.tables.append(Table(layer, kind, 4 * size, Tensor(self.device, layout, tuple(shards))))
        return self.tables[-1].tensor

    def of_kind(self, kind: str) -> list[Table]:
        """Returns the tables that have memory."""
        return [table for table in self.tables if table.kind == kind and table.layer in self._layers]

    @property
    def unfilled_bytes(self) -> int:
        """What it can still grow by."""
        spare = {kind: self._counts[kind] - rows for kind, rows in self.rows.items()}
        return sum(rows * table.row_bytes for kind, rows in spare.items() for table in self.of_kind(kind))

    def grow(self, kind: str, needed: int, steps: Steps) -> None:
        """Gives each table of a kind at least so many rows, and keeps the content."""
        tables, rows = self.of_kind(kind), self.rows[kind]
        small = rows * sum(table.row_bytes for table in tables) < SMALL_BYTES
        rows = _size_for(max(needed, 3 * rows * small), self._counts[kind])
        wanted = {table.tensor.shards[0]: rows * table.row_bytes for table in tables}
        # Old and new together pass the full size only in the last growth.
        steps.enlarge(
            {old: size for old, size in wanted.items() if size > old.size}, rows == self._counts[kind]
        )
        self.rows[kind] = rows


def unfilled(device: Device) -> list[int]:
    """Returns the bytes that each cache on the device's GPU may yet take."""
    return [cache.unfilled_bytes for cache in list(_caches) if cache.device.adapter == device.adapter]


def _size_for(needed: int, full: int) -> int:
    """Returns the full size, halved for as long as that leaves enough."""
    while full > 1 and ceil_div(full, 2) >= needed:
        full = ceil_div(full, 2)
    return full
