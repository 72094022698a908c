"""What a model that generates and an embedding model have in common."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import Error, FormatError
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
        return f"{type(self).__name__}(vocabulary={self.vocabulary}, context={self.context})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise FormatError("a Model cannot be pickled or copied; call load in each process")

    @property
    def fault(self) -> str | None:
        """Why the model can no longer compute, such as a lost device, or None if it can."""
        return self.device.stream.fault

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model as a GGUF file that llama.cpp also runs. An older file stays until that is whole.

        The weights are read again from the files that the model was loaded from. A vision tower goes
        to mmproj-NAME.gguf beside it.
        """
        self._check_open()
        if self.files is None:
            raise FormatError("only a model that `load` returned can be saved")
        save_model(self.files, path)
