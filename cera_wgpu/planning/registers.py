"""Keeping a default kernel within a GPU's registers. One that spills them to memory is many times slower.

A kernel estimates the registers that a thread needs. If the device has fewer, the kernel gives up one thing
after another, the cheapest first, until it fits. `make test-vendors` checks the outcome with real compilers.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import singledispatch
from itertools import product
from typing import Any, TypeVar

from cera_wgpu.kernels.attention import Decode, MatrixAttention, TiledAttention
from cera_wgpu.kernels.base import BuiltIn, ceil_div
from cera_wgpu.kernels.few_row import FewRow
from cera_wgpu.kernels.layers import DeltaRule
from cera_wgpu.kernels.staged import Matrix, Tiled
from cera_wgpu.runtime.capabilities import DeviceProfile

Kernel = TypeVar("Kernel", bound=BuiltIn)


def fitted(
    preferred: Iterable[Kernel], suits: Callable[[Kernel], bool], device: DeviceProfile
) -> Iterator[Kernel]:
    """Yields each kernel that suits, in its largest variant that the device has room for.

    Those that spill in every variant come last.
    """
    if device.cpu or not (budget := device.registers):
        yield from filter(suits, preferred)
        return

    def needs(kernel: BuiltIn) -> int:
        return kernel.registers + device.fragment_registers * kernel.fragments

    def crowding(kernel: BuiltIn) -> tuple[float, ...]:
        """How far it overfills a core. Decoding waits for memory, so a core must hold many threads."""
        threads = device.decoding_threads * isinstance(kernel, FewRow | Decode)
        shared = ceil_div(threads, kernel.threads) * kernel.workgroup_bytes / device.shared_bytes
        return max(shared, 1), max(threads * needs(kernel) / device.core_registers, 1)

    spilling = []
    for kernel in filter(suits, preferred):
        options = list(filter(suits, variants(kernel)))
        if small := [k for k in options if needs(k) <= min(budget, device.core_registers // k.threads)]:
            yield min(small, key=crowding)
        else:
            spilling.append(min(options, key=needs))
    yield from sorted(spilling, key=needs)


def _halvings(value: int, least: int = 1) -> list[int]:
    return [value, *_halvings(ceil_div(value, 2), least)] if value > least else [value]


@singledispatch
def variants(kernel: BuiltIn) -> Iterator[Any]:
    """Yields the kernel, and then others of its kind that need fewer registers, the fastest first."""
    yield kernel


@variants.register
def _(kernel: FewRow) -> Iterator[FewRow]:
    """Fewer rows come last, because the weights are then read more than once."""
    rows = [kernel.rows, *(fewer for fewer in (8, 4, 2) if fewer < kernel.rows)]
    loads = dict.fromkeys([(kernel.unroll, kernel.ahead), (1, False)])
    for count, columns, (unroll, ahead), slices in product(
        rows, _halvings(kernel.columns), loads, _halvings(kernel.slices, 16)
    ):
        yield replace(kernel, rows=count, columns=columns, unroll=unroll, ahead=ahead, slices=slices)


@variants.register
def _(kernel: Tiled) -> Iterator[Tiled]:
    """The tile keeps its outputs. It gets shallower, and then more threads share it."""
    shares = product(_halvings(kernel.thread_m, 2), _halvings(kernel.thread_n))
    for m, n in sorted(shares, key=lambda share: 1 / share[0] + 1 / share[1] / len(kernel.form.weights)):
        for depth in _halvings(kernel.tile_k, 32):
            yield replace(kernel, thread_m=m, thread_n=n, tile_k=depth)


@variants.register
def _(kernel: Matrix) -> Iterator[Matrix]:
    """The tile keeps its outputs. Less is loaded ahead, and then more subgroups share it."""
    width = kernel.tile_n * len(kernel.form.weights)
    grids = product(
        *([n for n in (1, 2, 4, 8, 16) if n >= now] for now in (kernel.groups_m, kernel.groups_n))
    )
    for m, n in sorted(grids, key=lambda grid: grid[0] / kernel.tile_m + grid[1] / width):
        for prefetch in _halvings(kernel.prefetch):
            yield replace(kernel, groups_m=m, groups_n=n, prefetch=prefetch)


@variants.register
def _(kernel: Decode) -> Iterator[Decode]:
    loads = dict.fromkeys([(kernel.unroll, True), (1, True), (1, False)])
    # More threads share the queries' memory, and fewer have less to merge.
    widths = kernel.width, min(2 * kernel.width, 256), min(kernel.width, 128)
    for rows, width, (unroll, ahead) in product(_halvings(kernel.rows), widths, loads):
        yield replace(kernel, rows=rows, width=width, unroll=unroll, ahead=ahead)


@variants.register
def _(kernel: TiledAttention) -> Iterator[TiledAttention]:
    for ahead, unroll in product((True, False), _halvings(kernel.unroll)):
        yield replace(kernel, ahead=ahead, unroll=unroll)


@variants.register
def _(kernel: MatrixAttention) -> Iterator[MatrixAttention]:
    """A subgroup takes fewer rows or columns, so more threads share each row, and that takes more keys."""
    for down, wider, longer in product(_halvings(kernel.down), (1, 2), (1, 2)):
        for groups_m in kernel.groups_m * kernel.down // down, kernel.groups_m, 2 * kernel.groups_m:
            yield replace(
                kernel,
                groups_m=min(groups_m, 8),
                groups_n=wider * kernel.groups_n,
                down=down,
                keys=longer * kernel.keys,
            )


@variants.register
def _(kernel: DeltaRule) -> Iterator[DeltaRule]:
    for parts, tokens in product((kernel.parts, 2 * kernel.parts), _halvings(kernel.tokens, 4)):
        if kernel.key_size // 4 % parts == 0:
            yield replace(kernel, parts=parts, tokens=tokens)
