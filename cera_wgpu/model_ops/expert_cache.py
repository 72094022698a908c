"""A cache on the device for experts that lie in host memory. The GPU runs it, so nothing is read back."""

from collections.abc import Sequence

import numpy as np

from cera_wgpu.formats.layout import TILE_ROWS, header
from cera_wgpu.formats.storage import Layout
from cera_wgpu.formats.table import I32
from cera_wgpu.kernels.experts import AdmitExperts, FetchExperts
from cera_wgpu.model_ops.buffers import mutable, overwrite
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import contiguous
from cera_wgpu.planning.views import View
from cera_wgpu.tensor import Tensor

VECTOR = 16  # bytes that a thread copies


def cacheable(layout: Layout) -> bool:
    """Whether each expert of a stack is a run of whole vectors, which a kernel can copy as they are."""
    if layout.format.quantized:
        return layout.shape[1] % TILE_ROWS == 0
    return layout.shape[-1] * layout.format.block_bytes % VECTOR == 0


class ExpertCache:
    """Has `slots` places for the experts of one layer. Each of the `stacks` has a part of every expert."""

    def __init__(self, stacks: Sequence[Tensor | None], slots: int) -> None:
        first = next(stack for stack in stacks if stack is not None)
        self.kernel = AdmitExperts(experts=len(first), slots=slots)
        self.state = mutable(first.device, I32, self.kernel.state.size)
        overwrite(self.state, bytes(self.state.nbytes))
        self.stacks = stacks
        self.copies = [None if stack is None else _places_for(stack, slots) for stack in stacks]

    def admit(self, ids: Tensor) -> Tensor:
        """Brings in those of a step's experts that are worth it. Returns each id's place.

        That is the id itself for an expert that stays in host memory, and otherwise the number of experts
        plus its slot.
        """
        places: Tensor = launch(_plan, (ids, self.state, *self.stacks, *self.copies), self.kernel)
        return places

    def counts(self) -> tuple[int, int]:
        """Returns how many experts the steps so far have used, and how many of those were in the cache."""
        used, found = self.state[:2].numpy().view(np.uint32).tolist()
        return used, found


def _places_for(stack: Tensor, slots: int) -> Tensor:
    copy = mutable(stack.device, stack.layout.format, slots, *stack.shape[1:])
    for shard in copy.shards:
        stack.device.stream.write(shard.buffer, 0, header(stack.layout.format).data)
    return copy


def _plan(plan: Builder, ids: View, state: View, *rest: View | AdmitExperts | None) -> View:
    *views, kernel = rest
    assert isinstance(kernel, AdmitExperts)
    ids, places = contiguous(plan, ids, any_base=True), plan.tensor(I32, ids.shape)
    sizes = {"pairs": ids.size, "tokens": ids.shape[0], "ids_base": ids.base}
    plan.launch(kernel, 1, {"ids": ids, "state": state, "places": places}, sizes)
    parts = {"admitted": kernel.state.admitted, "expert_of": kernel.state.expert_of}
    for stack, copy in zip(views, views[len(views) // 2 :]):
        if isinstance(stack, View) and isinstance(copy, View):
            start = len(header(stack.format)) // VECTOR
            for stored, stored_start, stored_stop in (shards := _shards(stack)):
                for cached, cached_start, cached_stop in _shards(copy):
                    ranges = {"stored_start": stored_start, "stored_stop": stored_stop, "header": start}
                    ranges |= {"cached_start": cached_start, "cached_stop": cached_stop}
                    bindings = {"state": state.slot, "stored": stored, "cached": cached}
                    vectors = shards[-1][2] // kernel.experts
                    plan.launch_each(FetchExperts(), vectors, bindings, parts | ranges)
    return places


def _shards(stack: View) -> list[tuple[int, int, int]]:
    """Returns each shard's slot, and the start and stop of the stack's vectors that it holds."""
    ranges, start = [], 0
    for slot, size in zip(stack.slots, stack.layout.shard_bytes()):
        ranges.append((slot, start, start := start + (size - len(header(stack.format))) // VECTOR))
    return ranges
