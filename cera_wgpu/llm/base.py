"""What a model that generates and an embedding model have in common."""

import os
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.loading.files import ModelFiles
from cera_wgpu.llm.saving import save_model
from cera_wgpu.runtime.device import Device

Ids: TypeAlias = list[int] | tuple[int, ...] | range | NDArray[np.integer[Any]]


class LoadedModel:
    """A model whose weights are on a device."""

    def __init__(self, device: Device, vocabulary: int, context: int, files: ModelFiles | None) -> None:
        self.device, self.vocabulary, self.context, self.files = device, vocabulary, context, files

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

        The weights are read again from the files that the model was loaded from.
        """
        if self.files is None:
            raise FormatError("only a model that `load` returned can be saved")
        save_model(self.files, path)
