"""The plan of attention over a KV cache: tiled for a prompt, and split over the context for a few tokens."""

from collections.abc import Iterator
from dataclasses import replace

from cera_wgpu.kernels.attention import Attention, Combine, Heads
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.views import View
from cera_wgpu.runtime.capabilities import Capabilities

BUSY = 512  # workgroups that fill a large GPU
MOST_SPLITS = 32
CPU_TILES = 128  # a workgroup, which keeps its loops under Mesa 22's cap of 65535 trips
LONGEST_CONTEXT = 1 << 19  # so that `Combine` has a thread for each of a CPU's parts


def _tiles(rows: int, device: Capabilities) -> Iterator[tuple[int, int, int, bool]]:
    """(rows, keys, unroll, staged), the preferred first."""
    few = min(1 << (rows - 1).bit_length(), 8)
    if not device.cpu:
        if rows > 16:
            yield from ((32, 64, 4, True), (32, 32, 4, True), (16, 64, 4, False))
        yield from ((few, 32, 4, True), (few, 32, 4, False))
    yield few, 32, 1, False


def attend(
    plan: Builder, heads: Heads, tokens: int, bindings: dict[str, View | int], sizes: dict[str, int]
) -> None:
    """`sizes` has heads, kv_heads and context; `bindings` has queries, cache, position and out."""
    ratio, device = sizes["heads"] // sizes["kv_heads"], plan.device
    rows = tokens * ratio
    options = [Attention(heads, *tile, split=False) for tile in _tiles(rows, device)]
    kernel = next((option for option in options if option.fits(device)), options[-1])
    groups, tiles = sizes["kv_heads"] * ceil_div(rows, kernel.rows), ceil_div(sizes["context"], kernel.keys)
    if device.cpu:
        splits = max(ceil_div(tiles, CPU_TILES), min(8 // groups, tiles))
    else:
        splits = max(min(BUSY // groups, MOST_SPLITS, tiles), 1)
    parameters = sizes | {"ratio": ratio, "rows": rows, "splits": splits}
    count = tokens * sizes["heads"]
    if splits > 1:
        kernel = replace(kernel, split=True)
        bindings = bindings | {"partials": plan.scratch(4 * count * splits * (heads.padded + 4))}
    plan.launch(kernel, groups * splits, bindings, parameters, work=2 * count * sizes["context"] * heads.size)
    if splits > 1:
        plan.launch(Combine(heads, kernel.keys), count, bindings, parameters)
