"""The plan of a matmul over experts.

Its rows are (token, choice) pairs, and its one batch axis is the experts: see templates/matmul/experts.wgsl.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod

from cera_wgpu.errors import LimitError
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.experts import GroupPairs
from cera_wgpu.kernels.few_row import FewRow
from cera_wgpu.kernels.matmul import Matmul
from cera_wgpu.planning import defaults
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import contiguous, copied, whole_rows, zeros
from cera_wgpu.planning.matmul import (
    M,
    N,
    Options,
    bindings_of,
    form_of,
    parameters_of,
    required_choice,
)
from cera_wgpu.planning.problem import FEW_ROWS, Problem
from cera_wgpu.planning.views import View, Views, shape_of, split_at

MOST_PAIRS = 1 << 18  # at a time, since one workgroup sorts them


@dataclass(frozen=True)
class Routing:
    """The ids of some tokens' experts, contiguous and in one shard, and their sortings by size of tile.

    With a cache, an id from `experts` on names a slot of the cache's copy of each stack. A pair whose id is
    out of range gives NaN. With `skips`, sorting leaves it out, so that it costs nothing and gives any value.
    """

    ids: View
    experts: int
    cached: Mapping[tuple[int, ...], View] = field(default_factory=dict)  # by the stack's shards
    skips: bool = False
    sorted: dict[int, int] = field(default_factory=dict)

    @property
    def places(self) -> int:
        """The number of ids that are in range."""
        return self.experts + max((copy.shape[0] for copy in self.cached.values()), default=0)

    def sorter(self, plan: Builder) -> GroupPairs:
        width = 256 if plan.device.threads >= 256 else 128
        return GroupPairs(capacity=ceil_div(self.places + 1, 256) * 256, width=width, skips=self.skips)

    def tiles(self, tile_m: int) -> int:
        """The most that any ids can need."""
        pairs = self.ids.size
        return (pairs + min(pairs, self.experts + 1) * (tile_m - 1)) // tile_m

    def grouped(self, plan: Builder, tile_m: int) -> int:
        """The buffer of the tiles and the sorted pairs."""
        if tile_m not in self.sorted:
            tiles, pairs = self.tiles(tile_m), self.ids.size
            routes = self.sorted[tile_m] = plan.scratch(4 * (3 * tiles + pairs))
            sizes = {"pairs": pairs, "experts": self.places, "tile_m": tile_m, "tiles_m": tiles}
            plan.launch(
                self.sorter(plan), 1, {"ids": self.ids, "routes": routes}, sizes | {"ids_base": self.ids.base}
            )
        return self.sorted[tile_m]


def token_ranges(plan: Builder, views: Sequence[View], widest: int) -> Iterator[tuple[int, int]]:
    """Ranges of the views' first axis over which each lies in one shard, and `widest` floats a pair fit one.

    The first view is the ids.
    """
    tokens, choices = views[0].shape
    pairs = min(plan.device.binding_bytes // (4 * max(widest, 4)), MOST_PAIRS)
    start = 0
    while start < tokens:
        count = min(pairs // choices, tokens - start)
        while count and (cuts := [cut for v in views if (cut := v.slice(0, start, start + count).cut())]):
            axis, at = min(cuts)
            count = 0 if axis else at
        if not count:
            raise LimitError(
                f"the {choices} rows of {widest} values of one token's experts exceed "
                f"the {plan.device.binding_bytes} bytes of one binding"
            )
        yield start, start + count
        start += count


def in_rows(plan: Builder, view: View) -> View:
    """The view or a copy, contiguous and with no token in two shards."""
    token = prod(view.shape[1:]) or 1
    straddles = view.cut() and any((bound - view.offset) % token for bound in view.layout.bounds[1:-1])
    return copied(plan, view) if straddles else contiguous(plan, view, any_base=True)


def multiply_experts(
    plan: Builder, out: View, x: View, routing: Routing, weights: Views, biases: Views, options: Options
) -> None:
    """Fills out (tokens, choices, n). x is (tokens, k) or (tokens, choices, k), and both are contiguous.

    The weights are (experts, n, k), and the biases (experts, n).
    """
    if not out.size:
        return
    _multiply(plan, out, x, routing, range(routing.experts), weights, biases, options)
    if routing.cached:  # each pair is computed in one of the two places, and skipped in the other
        weights, biases = (
            {name: routing.cached[v.slots] for name, v in of.items()} for of in (weights, biases)
        )
        places = range(routing.experts, routing.places)
        _multiply(plan, out, x, routing, places, weights, biases, replace(options, constant_weights=False))


def _multiply(
    plan: Builder,
    out: View,
    x: View,
    routing: Routing,
    ids: range,
    weights: Views,
    biases: Views,
    options: Options,
) -> None:
    pairs, n, x = routing.ids.size, out.shape[-1], x.reshaped(prod(x.shape[:-1]), x.shape[-1])
    if not x.size:  # a sum of nothing is one product of zeros
        zero = zeros(plan)
        x, weights = zero.broadcast((pairs, 1)), dict.fromkeys(weights, zero.broadcast((1, n, 1)))
    k = x.shape[1]
    views = {"out": out.reshaped(pairs, n, 1), "x": x.slice(0, 0, 1).with_axis(N)}
    views |= {name: whole_rows(plan, w).with_axis(M) for name, w in weights.items()}
    views |= {name: bias.with_axis(1).with_axis(-1) for name, bias in biases.items()}
    views = {name: view.broadcast((len(ids), pairs, n, k)) for name, view in views.items()}
    waiting = [(ids.start, views)]
    while waiting:
        first, piece = waiting.pop()
        if cuts := [cut for view in piece.values() if (cut := view.cut())]:
            axis, at = min(cuts)
            waiting += zip((first, first + at * (axis == 0)), split_at(piece, axis, at))
        else:
            _launch(plan, piece, x, first, routing, options)


def _launch(plan: Builder, views: Views, x: View, first: int, routing: Routing, options: Options) -> None:
    _, pairs, n, k = shape_of(views)
    form = replace(form_of(views, options), x=x.operand, experts=True)
    if k > FewRow.longest_sum:
        raise LimitError(f"an expert's rows can have at most {FewRow.longest_sum} weights, got {k}")
    rows = defaults.rows_an_expert(pairs, routing.experts) if routing.sorter(plan).fits(plan.device) else 1
    if k > Matmul.longest_sum:  # which only the kernel for few rows sums whole
        rows = min(rows, FEW_ROWS // 2)
    choice = required_choice(plan, Problem(form, rows, n, k, min(pairs, routing.experts), options.fast))
    kernel = choice.kernel
    routes = routing.grouped(plan, kernel.tile[0]) if kernel.grouped else routing.ids
    bindings = bindings_of(plan, kernel, views, x, options) | {"routes": routes}
    tiles_m, tiles_n = routing.tiles(kernel.tile[0]), ceil_div(n, kernel.tile[1])
    parameters = parameters_of(kernel, views) | {
        "x_row_stride": x.strides[0],
        "tiles_m": tiles_m,
        "tiles_n": tiles_n,
        "experts": routing.places,
        "first_expert": first,
        "pairs_a_row": pairs // x.shape[0],
        "routes_base": routing.ids.base,
    }
    work = len(form.weights) * max(pairs, 16 * min(pairs, routing.experts)) * n * k
    plan.launch(kernel, tiles_m * tiles_n, bindings, parameters, work=work, route=choice.route)
