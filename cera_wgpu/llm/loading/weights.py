"""Uploading a checkpoint's tensors, with their shapes checked."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from cera_wgpu.errors import FormatError, MissingTensorError
from cera_wgpu.io.entry import Entry
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Tensor, array


class Weights:
    """Hands out each tensor once. Whatever is left at `close` would have been ignored, so it is refused."""

    def __init__(self, tensors: Mapping[str, Entry], device: Device) -> None:
        self.device, self._left = device, dict(tensors)
        size = sum(entry.nbytes for entry in self._left.values())
        self._progress = tqdm(desc="loading", total=size, unit="B", unit_scale=True, leave=False, delay=0.5)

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

    def matrix(self, name: str, rows: int, columns: int) -> Tensor:
        return self._take(name, rows, columns).upload(self.device)

    def stacked(self, rows: Mapping[str, int], columns: int) -> list[Tensor]:
        """Matrices as one if they share a format, so that one product serves them all."""
        entries = [self._take(name, count, columns) for name, count in rows.items()]
        if len({entry.format for entry in entries}) > 1:
            return [entry.upload(self.device) for entry in entries]
        starts = [0, *accumulate(entry.nbytes for entry in entries)]

        def read(start: int, stop: int) -> NDArray[np.uint8]:
            spans = [
                (entry, max(start - at, 0), min(stop - at, entry.nbytes))
                for entry, at in zip(entries, starts)
            ]
            return np.concatenate([entry.read(first, last) for entry, first, last in spans if first < last])

        return [Entry(entries[0].format, (sum(rows.values()), columns), read).upload(self.device)]

    def values(self, name: str, size: int) -> NDArray[np.float32]:
        """Gains or a bias, on the host."""
        return self._take(name, size).upload(self.device).numpy().astype(np.float32)

    def vector(self, name: str, size: int) -> Tensor:
        return array(self.values(name, size), device=self.device)

    def close(self) -> None:
        self._progress.close()
        if self._left:
            raise FormatError(
                f"this architecture has no use for the model's {', '.join(list(self._left)[:4])}"
            )
