"""Handing a checkpoint's tensors to the blocks of a model, with their names and shapes checked."""

from collections.abc import Mapping
from itertools import accumulate, groupby

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from cera_wgpu.errors import FormatError, MissingTensorError
from cera_wgpu.formats.storage import lay_out
from cera_wgpu.formats.table import F32
from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.loading.quantizing import FLOATS, converted
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Tensor


class Weights:
    """Hands out each tensor once. Whatever is left at `close` would have been ignored, so it is refused.

    In a `rehearsal` the Tensors have no content, so a model can be checked before anything is uploaded.
    """

    def __init__(self, tensors: Mapping[str, Entry], device: Device, precision: str, rehearsal: bool) -> None:
        self.device, self.precision, self._left = device, precision, dict(tensors)
        self._blank = device._executor.allocate(16) if rehearsal else None
        size = sum(entry.nbytes for entry in self._left.values())
        self._progress = tqdm(
            desc="loading",
            total=size,
            unit="B",
            unit_scale=True,
            leave=False,
            delay=0.5,
            disable=rehearsal or None,
        )

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def rows(self, name: str) -> int:
        return sum(self._entry(name).shape[:1])

    def _entry(self, name: str) -> Entry:
        if name not in self._left:
            raise MissingTensorError(f"the model has no tensor {name!r}")
        return self._left[name]

    def _take(self, name: str, *shape: int) -> Entry:
        if (entry := self._entry(name)).shape != shape:
            raise FormatError(f"tensor {name!r} has shape {entry.shape}, and the model's sizes need {shape}")
        self._progress.update(entry.nbytes)
        return self._left.pop(name)

    def _upload(self, entry: Entry) -> Tensor:
        if self._blank is None:
            return entry.upload(self.device)
        layout = lay_out(entry.format, entry.shape, self.device._capabilities.binding_bytes)
        return Tensor(self.device, layout, (self._blank,) * (len(layout.bounds) - 1))

    def matrix(self, name: str, *shape: int) -> Tensor:
        return self._upload(self._take(name, *shape))

    def stacked(self, rows: Mapping[str, int], columns: int) -> tuple[Tensor, ...]:
        """Returns the matrices, with neighbours of one format as one, so that one matmul serves them."""
        entries = [self._take(name, count, columns) for name, count in rows.items()]
        return tuple(self._upload(_joined(list(same))) for _, same in groupby(entries, lambda e: e.format))

    def joined(self, sizes: Mapping[str, int]) -> Tensor:
        """Returns vectors, such as the weights of norms or biases, end to end in f32."""
        return self._upload(
            _joined([self._in_f32(name, self._take(name, size)) for name, size in sizes.items()])
        )

    def vector(self, name: str, size: int) -> Tensor:
        return self.joined({name: size})

    def optional(self, name: str, size: int) -> Tensor | None:
        return self.vector(name, size) if name in self else None

    def _in_f32(self, name: str, entry: Entry) -> Entry:
        def read(start: int, stop: int) -> NDArray[np.uint8]:
            return entry.upload(self.device).numpy().astype(np.float32).view(np.uint8)[start:stop]

        return converted(name, entry, F32) if entry.format in FLOATS else Entry(F32, entry.shape, read)

    def close(self) -> None:
        self._progress.close()
        if self._left:
            raise FormatError(
                f"this architecture has no use for the model's {', '.join(list(self._left)[:4])}"
            )


def _joined(entries: list[Entry]) -> Entry:
    """Entries of one format, along their first axis."""
    starts = [0, *accumulate(entry.nbytes for entry in entries)]

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        spans = [
            (entry, max(start - at, 0), min(stop - at, entry.nbytes)) for entry, at in zip(entries, starts)
        ]
        parts = [entry.read(first, last) for entry, first, last in spans if first < last]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return Entry(entries[0].format, (sum(entry.shape[0] for entry in entries), *entries[0].shape[1:]), read)
