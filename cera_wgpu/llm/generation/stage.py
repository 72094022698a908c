"""The layers that one device runs, with their cache."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.formats.table import F32
from cera_wgpu.llm.blocks.cache import Cache
from cera_wgpu.llm.blocks.network import Network
from cera_wgpu.llm.generation.step import Limits, Step
from cera_wgpu.model_ops.batch import Batch, padded
from cera_wgpu.model_ops.buffers import mutable, overwrite
from cera_wgpu.model_ops.paged import copy_rows
from cera_wgpu.ops.copies import packed
from cera_wgpu.runtime.memory import Buffer
from cera_wgpu.runtime.steps import Steps
from cera_wgpu.tensor import Tensor, array

LARGEST_REPLAY = 256 * 4096  # tokens times the model's width. A larger step hides the host's time.

T = TypeVar("T")


class Output(NamedTuple):
    """A result of a step, which can be read until the next step. Unlike a Tensor, it holds no memory."""

    buffer: Buffer
    shape: tuple[int, ...]
    nbytes: int


def outputs(*tensors: Tensor) -> list[Output]:
    whole = [t if t.layout.contiguous and not t.layout.offset else packed(t) for t in tensors]
    return [Output(tensor.shards[0].buffer, tensor.shape, tensor.nbytes) for tensor in whole]


class Stage:
    """`scratch` has the sizes of the buffers that its steps need, which it makes at once and keeps."""

    def __init__(
        self,
        network: Network,
        layers: Iterable[int],
        cache: Cache,
        limits: Limits,
        scratch: Iterable[int] = (),
    ) -> None:
        self.network, self.layers, self.cache, self.device = network, layers, cache, cache.device
        self.steps, self._limits = Steps(self.device, scratch), limits
        self.rows = padded(limits.tokens + 2 * limits.sequences)
        self.batch = Batch(
            self.device,
            self.rows,
            limits.sequences,
            limits.pages,
            windows=limits.window > 0,
            recurrent=limits.slots > 0,
            offsets=limits.short_context > 0 or limits.spatial,
            images=limits.images,
        )
        network.adapters.tokens.allocate(self.device, self.rows)
        self._inboxes: dict[tuple[int, ...], Tensor] = {}

    def prepare(self, step: Step) -> None:
        """Makes room in the cache for what the step writes, copies its pages, and describes its tokens."""
        copies = {"pages": step.page_copies, "window_pages": step.window_copies}
        for kind, rows in self.cache.rows.items():
            if rows < getattr(self._limits, kind):
                highest = max(chain([0], *copies.get(kind, ()), *(span.rows(kind) for span in step.spans)))
                if highest >= rows:
                    self.cache.grow(kind, highest + 1, self.steps)
        for kind, pairs in copies.items():
            if pairs:
                uploaded = array(pairs, device=self.device)
                for table in self.cache.of_kind(kind):
                    copy_rows(table.tensor, uploaded)
        if step.spans:
            self.batch.describe(step.spans)
            self.network.adapters.tokens.describe(span.adapter for span in self.batch.spans for _ in span.ids)

    def launch(self, name: str, launches: Callable[[], T]) -> T:
        """Launches a part of the described step, from a recording if the step is small."""
        shape = self.batch.shape
        if shape.tokens * min(self.network.head.shape[1], 4096) <= LARGEST_REPLAY:
            return self.steps.replay((name, shape, self.network.adapters.tokens.active), launches)
        return self.steps.run(launches)

    def through(self, x: Tensor, inputs: Tensor | None = None) -> Tensor:
        """Returns the states after this stage's layers."""
        return self.network.through(self.layers, self.batch, x, inputs)

    def read(self, output: Output) -> NDArray[np.float32]:
        """Waits for a result."""
        values = np.empty(output.shape, np.float32)
        self.device.stream.read(output.buffer, values.data.cast("B"))
        return values

    def receive(self, values: NDArray[np.float32]) -> Tensor:
        """Uploads another device's result. Rows of one shape always get one buffer, as recordings need."""
        inbox = self.inbox(values.shape)
        overwrite(inbox, values.data)
        return inbox

    def inbox(self, shape: tuple[int, ...]) -> Tensor:
        if shape[1:] not in self._inboxes:
            self._inboxes[shape[1:]] = mutable(self.device, F32, self.rows, *shape[1:])
        return self._inboxes[shape[1:]][: shape[0]]
