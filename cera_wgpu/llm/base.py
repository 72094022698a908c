"""What a model that generates and an embedding model have in common."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from cera_wgpu.errors import Error, FormatError
from cera_wgpu.llm.checkpoint.folder import Folder
from cera_wgpu.llm.generation.engine import CLOSED
from cera_wgpu.llm.loading.files import ModelFiles
from cera_wgpu.llm.loading.plan import Plan, give_back
from cera_wgpu.llm.saving import save_model
from cera_wgpu.runtime.device import Device

Ids: TypeAlias = list[int] | tuple[int, ...] | range | NDArray[np.integer[Any]]


class LoadedModel(ABC):
    """A model whose weights are on a device."""

    def __init__(
        self, devices: Sequence[Device], vocabulary: int, plan: Plan, files: ModelFiles | None
    ) -> None:
        self.device, self.vocabulary, self.context, self.files = devices[0], vocabulary, plan.context, files
        self.plan, self._devices, self._closed = plan, devices, False

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the model's memory at once. Replies that are running, and any later use, raise `cw.Error`."""
        if not self._closed:
            self._closed = True
            self._release()
            give_back(self._devices)

    @abstractmethod
    def _release(self) -> None:
        """Drops every reference to the model's Tensors."""

    def _check_open(self) -> None:
        if self._closed:
            raise Error(CLOSED)

    def __repr__(self) -> str:
        facts = [*self._origin(), f"context={self.context}", f"vocabulary={self.vocabulary}"]
        where = (
            "closed" if self._closed else f"on {' and '.join(each.adapter.name for each in self._devices)}"
        )
        return f"{type(self).__name__}({', '.join(facts)}, {where})"

    def __str__(self) -> str:
        return repr(self) if self._closed or not self.plan.places else f"{self!r}\n{self.plan}"

    def _origin(self) -> list[str]:
        """Returns the model's name, its architecture, its size and the format of most of its weights."""
        if self.files is None:
            return []
        place, checkpoint, counts = self.files.place, self.files.checkpoint, Counter[str]()
        for entry in checkpoint.tensors.values():
            counts[entry.format.name] += prod(entry.shape)
        name = place.name if isinstance(place, Folder | Path) else place.path.name
        size, dtype = tqdm.format_sizeof(counts.total()).replace("G", "B"), counts.most_common(1)[0][0]
        return [repr(name), checkpoint.architecture, f"{size} parameters", self.files.quantize or dtype]

    def __reduce__(self) -> tuple[Any, ...]:
        raise FormatError("a Model cannot be pickled or copied; call load in each process")

    @property
    def fault(self) -> str | None:
        """Why the model can no longer compute, such as a lost device, or None if it can."""
        return CLOSED if self._closed else self.device.stream.fault

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model as a GGUF file that llama.cpp also runs. An older file stays until that is whole.

        The weights are read again from the files that the model was loaded from. A vision tower goes
        to mmproj-NAME.gguf beside it.
        """
        self._check_open()
        if self.files is None:
            raise FormatError("only a model that `load` returned can be saved")
        save_model(self.files, path)
