"""The description of a step's tokens, in a buffer that the kernels read."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from cera_wgpu.formats.table import I32
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.sampling import Feed, Keep
from cera_wgpu.model_ops.buffers import in_one_binding, mutable, overwrite
from cera_wgpu.model_ops.images import Image, overlaps, places
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.attention import BatchShape
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import as_f32
from cera_wgpu.planning.views import View
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Tensor

FEW_TOKENS = 8  # of one sequence, which attend one by one
NO_OUTPUT = NO_SLOT = -1
_PADDED = (1, 2, 3, 4, 5, 6, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160)


def padded(count: int) -> int:
    """Rounds a number of rows up to one of a few, so that a new number seldom needs a new plan."""
    return next((size for size in _PADDED if size >= count), ceil_div(count, 64) * 64) if count else 0


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence."""

    ids: Sequence[int]  # -1 - i stands for the id that row i of the step before chose
    start: int  # the number of the sequence's tokens that the cache holds before them
    pages: Sequence[int]  # the sequence's block table
    outputs: int = 0  # how many of the last tokens have their final states kept
    first_output: int = 0  # the row that the first of those goes to
    position_offset: int = 0  # a token's position, for RoPE, is this plus its index in the sequence
    window_pages: Sequence[int] = ()  # the block table of the layers that see only a window
    source: int = NO_SLOT  # the slot with the recurrent state before the first token, unless that is zero
    stores: Mapping[int, int] | None = None  # slots for the recurrent states after tokens, by their offsets
    images: Sequence[Image] = ()  # all of its sequence's
    adapter: int = -1  # the number of its sequence's LoRA adapter

    def rows(self, kind: str) -> Iterable[int]:
        """Returns the "pages", "window_pages" or "slots" that it writes to, among others that it reads."""
        return (self.stores or {}).values() if kind == "slots" else getattr(self, kind)


class Batch:
    """`table` holds vectors of four integers, and `describe` rewrites it for each step.

    A token's is (index in its sequence, block table, id, output row), and then a chunk's is (first token,
    count, index, block table). The block tables follow, each named by its first word, where 0 marks
    padding. With `offsets`, the word before a block table is its span's `position_offset`.

    In a step with images, the block tables come after a further vector for each token: its `places`. The ids
    of the images' tokens are 0 there, and `images` lists their first rows and their indexes in the sequence.

    With `windows`, `window_table` is a second table, which names the pages of the window layers.

    If `recurrent`, `slots` has (offset in its span, the span's count, source, store) for each token, and then
    (first token, count, source, 0) for each span. A count of 0 marks padding.
    """

    def __init__(
        self,
        device: Device,
        tokens: int,
        sequences: int,
        pages: int,
        *,
        windows: bool = False,
        recurrent: bool = False,
        offsets: bool = False,
        images: bool = False,
    ) -> None:
        size = 4 * padded(tokens) * (1 + images) + 8 * sequences + 4 + sequences * (pages + 1)
        self.table = mutable(device, I32, size)
        self.window_table = mutable(device, I32, size) if windows else self.table
        self.slots = mutable(device, I32, 8 * padded(tokens) + 8 * sequences) if recurrent else None
        self.shape, self.offsets = BatchShape(0, 0, 0, 0, False), offsets
        self.images: list[tuple[int, Image, range]] = []
        self.spans: list[Span] = []  # in the order of their tokens

    @property
    def may_pad(self) -> bool:
        """Whether a step of this shape can have rows that only pad it."""
        return self.shape.tokens > 1 and padded(self.shape.tokens - 1) == self.shape.tokens

    def describe(self, spans: Sequence[Span]) -> None:
        singles = [span for span in spans if len(span.ids) <= FEW_TOKENS]
        chunks = [span for span in spans if len(span.ids) > FEW_TOKENS]
        shape = shape_of([len(span.ids) for span in spans], _depth(spans))
        self.spans = singles + chunks
        self.images = _images(singles + chunks) if any(span.images for span in spans) else []
        self.shape = shape = replace(shape, images=True) if self.images else shape
        start = 4 * (shape.tokens * (1 + shape.images) + shape.chunks)  # of the block tables
        tokens, records, tables = array("i"), array("i"), array("i")
        for span in singles + chunks:
            if self.offsets:
                tables.append(span.position_offset)
            count, table = len(span.ids), start + len(tables)
            if count > FEW_TOKENS:
                records.extend((len(tokens) // 4, count, span.start, table))
            for i, id in enumerate(span.ids):
                output = i - count + span.outputs
                tokens.extend(
                    (span.start + i, table, id, span.first_output + output if output >= 0 else NO_OUTPUT)
                )
            tables.extend(span.pages)
        tokens.extend((0, 0, 0, NO_OUTPUT) * (shape.tokens - len(tokens) // 4))
        records.extend((shape.tokens, 0, 0, 0) * (shape.chunks - len(chunks)))
        if shape.images:
            for row, _, indexes in self.images:
                tokens[4 * row + 2 : 4 * (row + len(indexes)) : 4] = array("i", [0] * len(indexes))
            for span in singles + chunks:
                records.frombytes(places(span.images, span.start, span.start + len(span.ids)).tobytes())
            records.extend([0] * (start - len(tokens) - len(records)))
        overwrite(self.table, memoryview(tokens + records + tables))
        if self.window_table is not self.table:
            del tables[:]
            for span in singles + chunks:
                tables.extend([span.position_offset] * self.offsets)
                tables.extend(span.window_pages)
            overwrite(self.window_table, memoryview(tokens + records + tables))
        if self.slots is not None:
            overwrite(self.slots, memoryview(_slot_records(singles + chunks, shape)))

    def ids(self, chosen: Tensor) -> Tensor:
        """Returns the tokens' ids. `chosen` is what sampling wrote in the step before."""
        result: Tensor = launch(_plan_ids, (self.table, chosen), self.shape.tokens)
        return result

    def keep(self, x: Tensor, states: Tensor) -> None:
        """Copies the rows of x to their tokens' output rows of the mutable matrix `states`."""
        launch(_plan_keep, (self.table, x, states))


def _images(spans: Sequence[Span]) -> list[tuple[int, Image, range]]:
    found, row = [], 0
    for span in spans:
        for image, indexes in overlaps(span.images, span.start, span.start + len(span.ids)):
            found.append((row + indexes.start - span.start, image, indexes))
        row += len(span.ids)
    return found


def _slot_records(spans: Sequence[Span], shape: BatchShape) -> "array[int]":
    tokens, records = array("i"), array("i")
    for span in spans:
        count, stores = len(span.ids), span.stores or {}
        records.extend((len(tokens) // 4, count, span.source, 0))
        for offset in range(count):
            tokens.extend((offset, count, span.source, stores.get(offset, NO_SLOT)))
    tokens.extend([0] * (4 * shape.tokens - len(tokens)))
    records.extend([0] * 4 * (shape.singles + shape.chunks - len(spans)))
    return tokens + records


def _depth(spans: Iterable[Span]) -> int:
    return max(span.start + len(span.ids) for span in spans)


def shape_of(counts: Sequence[int], depth: int) -> BatchShape:
    """The shape of a step whose sequences bring these numbers of tokens."""
    chunks = sum(count > FEW_TOKENS for count in counts)
    singles = sum(count for count in counts if count <= FEW_TOKENS)
    deep = 512 << 2 * ceil_div(max((depth - 1).bit_length() - 9, 0), 2)  # 512 times a power of four
    return BatchShape(
        padded(sum(counts)),
        padded(singles),
        chunks and 1 << (chunks - 1).bit_length(),
        deep,
        max(counts) == 1,
    )


def _plan_ids(plan: Builder, batch: View, chosen: View, tokens: int) -> View:
    ids = plan.tensor(I32, (tokens,))
    plan.launch_each(Feed(), tokens, {"batch": batch, "chosen": chosen, "ids": ids}, {})
    return ids


def _plan_keep(plan: Builder, batch: View, x: View, states: View) -> None:
    bindings = {"batch": batch, "x": in_one_binding(as_f32(plan, x)), "states": states}
    plan.launch_each(Keep(), x.size, bindings, {"width": x.shape[1], "pitch": states.strides[0]})
