"""Finds what a model needs of a device, by building it without weights and tracing its largest steps."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

from cera_wgpu.errors import FormatError
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.cache import PAGE
from cera_wgpu.llm.architectures import ARCHITECTURES
from cera_wgpu.llm.blocks import Cache, Network
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.weights import NOWHERE, Residence, Weights
from cera_wgpu.llm.generation.runner import Runner
from cera_wgpu.llm.generation.stage import Stage
from cera_wgpu.llm.generation.step import Limits
from cera_wgpu.llm.loading.placement import Needs, Part, Weight
from cera_wgpu.llm.vision import built_tower, tower_tensors
from cera_wgpu.llm.vision.tower import Tower
from cera_wgpu.model_ops.expert_cache import cacheable
from cera_wgpu.model_ops.rope import POSITIONS
from cera_wgpu.runtime.ahead import Trace, compile_ahead
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.staging import Uploads
from cera_wgpu.tensor import Tensor

MOST_SEQUENCES, STEP_TOKENS = 128, 512
FEW_SEQUENCES, FEW_STEP_TOKENS = 8, 64  # where nothing else fits
# Kernels that a first reply does not need wait this many seconds, because rendering them slows the upload.
COMPILE_DELAY = 1.0
KINDS = "pages", "window_pages", "slots"


class Recipe(NamedTuple):
    """A checkpoint, and how it is to be computed."""

    checkpoint: Checkpoint
    precision: str
    cache_dtype: str
    guesses: bool = False  # with its own layer for that

    def built(
        self, device: Device, residence: Residence, limits: Limits | None, uploads: Uploads | None = None
    ) -> tuple[Network, Weights, Cache, Tower | None]:
        """Builds the whole network. Only the layers of the residence get memory."""
        config = self.checkpoint.config(self.guesses)
        counts = {kind: getattr(limits, kind, 1) for kind in KINDS}
        cache = Cache(device, self.cache_dtype, counts, residence.layers)
        projector, tensors = self.checkpoint.projector, self.checkpoint.tensors
        tensors = {**tensors, **tower_tensors(projector)} if projector else tensors
        weights = Weights(tensors, device, self.precision, residence, self.checkpoint.adapters, uploads)
        tower = built_tower(projector, weights, config.width) if projector else None
        cache.whole_images = bool(tower and tower.whole)
        network = ARCHITECTURES[self.checkpoint.architecture](config, weights, cache)
        if self.guesses and not network.guesser:
            raise FormatError(f"draft='mtp' is not supported for {self.checkpoint.architecture}; use 'ngram'")
        network.adapters = weights.adapters
        config.refuse_unread()
        weights.close()
        return network, weights, cache, tower


class Scratch(NamedTuple):
    """What a device's steps need."""

    buffers: list[int]  # the sizes of the arena's
    nbytes: int  # of those, and of the tables that describe a step


def scratch_of(device: Device, trace: Trace) -> Scratch:
    buffers = trace.scratch.sizes
    kept = sum(device.footprint(allocation.size) for allocation in trace.constants)
    # A step of a shape that was not traced can need one more small buffer.
    return Scratch(buffers, kept + sum(map(device.footprint, buffers)) * 17 // 16)


def derived_bytes(weight: Tensor) -> int:
    """Returns what the kernels traced so far compute once from a weight, and keep."""
    derived = (kept for shard in weight.shards for kept in (shard.derived or {}).values())
    return sum(weight.device.footprint(kept.size) for kept in derived)


class Survey:
    """A dry run on each device, which also finds a model's faults before anything is uploaded."""

    def __init__(self, recipe: Recipe, devices: Sequence[Device]) -> None:
        self.devices = devices
        self._dry = [recipe.built(device, NOWHERE, None) for device in devices]
        self._network, self._weights, self._cache, self._tower = self._dry[0]
        self._binding = min(device.profile.binding_bytes for device in devices)
        count = len(self._network.layers)
        starts = [i for i in range(count + 1) if not any(i in layers[1:] for layers in self._cache.shared)]
        self.groups = [range(0), *(range(*pair) for pair in pairwise(starts))]  # each part's layers

    def _row_bytes(self, kind: str) -> list[int]:
        return [table.row_bytes for table in self._cache.tables if table.kind == kind]

    @property
    def longest_context(self) -> int:
        """The most tokens for which each layer's pages fit one binding."""
        rows, windows = self._row_bytes("pages"), self._row_bytes("window_pages")
        if windows and (self.limits(POSITIONS).window_pages or POSITIONS) * max(windows) > self._binding:
            rows += windows
        return min(self._binding // max(rows, default=1) * PAGE, POSITIONS)

    def limits(self, context: int, small: bool = False) -> Limits:
        """The logits of a step, and the table of final states, each have to fit one binding."""
        pages, (vocabulary, width), cache = ceil_div(context, PAGE), self._network.head.shape, self._cache
        rows = max(self._binding // (4 * max(vocabulary, 4 * width + 16)), 1)
        # A discrete GPU stays far from its watchdog with longer steps.
        discrete = all(device.adapter.kind == "discrete" for device in self.devices)
        longer = 1 if not discrete or width > 4096 else 2 if width > 2048 else 4
        tokens = min(FEW_STEP_TOKENS if small else STEP_TOKENS * longer, pages * PAGE)
        sequences = min(FEW_SEQUENCES if small else MOST_SEQUENCES, max(pages, 16), rows)
        whole = min(tower.most_tokens, context) if (tower := self._tower) and tower.whole else 0
        tokens = max(tokens, whole)
        reads = min(STEP_TOKENS, tokens, context, rows)
        limits = Limits(pages, PAGE, sequences, tokens, reads, short_context=cache.short_context)
        limits = limits._replace(images=bool(tower), whole_image=whole, spatial=bool(tower and tower.spatial))
        if cache.window:  # room for a step, and for 4 to 32 whole windows: as many as make 4096 tokens
            one = ceil_div(cache.window, PAGE) + 1
            if (needed := ceil_div(tokens, PAGE) + min(max(4096 // PAGE, 4 * one), 32 * one)) < pages:
                limits = limits._replace(window=cache.window, window_pages=needed)
        if sizes := self._row_bytes("slots"):  # 24 slots where 1 GiB holds them, and more if they are small
            wanted = 4 if small else max((256 << 20) // sum(sizes), min((1 << 30) // sum(sizes), 24), 8)
            limits = limits._replace(slots=max(min(wanted, self._binding // max(sizes), 3 * sequences), 2))
        return limits

    def _runner(self, index: int, limits: Limits, layers: Sequence[int] = ()) -> Runner:
        network, _, cache, tower = self._dry[index]
        return Runner([Stage(network, layers or range(len(network.layers)), cache, limits)], limits, tower)

    def _unlike_layers(self) -> list[int]:
        """Returns one of each set of layers that have the same shapes, formats and kinds of cache."""
        traits: dict[int, list[object]] = {layer: [] for layer in range(len(self._network.layers))}
        for weight in self._weights.handed_out:
            traits.get(weight.layer, []).append(weight.tensor.layout)
        for table in self._cache.tables:
            traits[table.layer].append(table.kind)
        return sorted({tuple(own): layer for layer, own in traits.items()}.values())

    def scratch(self, index: int, context: int, small: bool) -> Scratch:
        device, trace = self.devices[index], Trace()
        runner = self._runner(index, self.limits(context, small))
        trace.follow(partial(runner.trace_largest_steps, context, first=not index, spread=len(self._dry) > 1))
        return scratch_of(device, trace)

    def compile_ahead(self, context: int, limits: Limits) -> None:
        for index, device in enumerate(self.devices):
            if device.pipelines.compiles_ahead:
                runner = self._runner(index, limits, self._unlike_layers())
                compile_ahead(device, runner.trace_first_steps)
                compile_ahead(device, partial(runner.trace_usual_steps, context), COMPILE_DELAY)

    def needs(self, scratch: Sequence[Scratch], small: bool) -> Needs:
        """It must follow `scratch`, whose traces show what kernels derive from weights and keep."""
        footprint = self.devices[0].footprint
        part_of = {layer: index for index, layers in enumerate(self.groups) for layer in layers}
        movable: dict[int, list[Weight]] = defaultdict(list)
        fixed, experts = defaultdict[int, int](int), defaultdict[int, list[int]](list)
        for each in zip(*(weights.handed_out for _, weights, *_ in self._dry)):
            (name, layer, kind, tensor), copies = each[0], [weight.tensor for weight in each]
            index, size = part_of.get(layer, 0), sum(footprint(shard.size) for shard in tensor.shards)
            fixed[index] += max(map(derived_bytes, copies))
            if kind:
                movable[index].append(Weight(name, size, kind))
            else:  # the cache of experts has copies of their biases
                fixed[index] += size * (2 if name.endswith("_exps.bias") else 1)
            if kind == "experts":
                experts[index].append(len(tensor) * cacheable(tensor.layout))

        limits = cache(partial(self.limits, small=small))

        def tables(context: int, layers: Sequence[int]) -> list[int]:
            counts = limits(context)._asdict()
            own = (table for table in self._cache.tables if table.layer in layers)
            return [footprint((counts[table.kind] or counts["pages"]) * table.row_bytes) for table in own]

        def part(index: int, layers: range) -> Part:
            own = cache(lambda context: fixed[index] + sum(tables(context, layers)))
            return Part(tuple(movable[index]), own, min(experts[index], default=0))

        # While the cache grows for the last time, one table's old half is still there.
        growing = cache(lambda context: max(tables(context, range(len(part_of))), default=0) // 2)
        parts = [part(index, layers) for index, layers in enumerate(self.groups)]
        return Needs(parts, lambda device, context: scratch[device].nbytes + growing(context))
