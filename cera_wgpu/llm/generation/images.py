"""The states of a step's image tokens: a tower computes them, and they take the place of embeddings."""

from collections import OrderedDict
from itertools import starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.formats.host import converted, natural_format
from cera_wgpu.formats.table import F32
from cera_wgpu.llm.blocks.network import Pictured
from cera_wgpu.llm.generation.stage import Stage, outputs
from cera_wgpu.llm.vision.tower import Tower
from cera_wgpu.model_ops.buffers import mutable, overwrite
from cera_wgpu.model_ops.images import Image
from cera_wgpu.tensor import Tensor

KEPT_BYTES = 256 << 20  # of host memory, for the states of the latest tiles


class ImageStates:
    """A tile is encoded when a step first has its tokens, so not at all if the KV cache has those.

    The tower runs on the stage that has the embedding, and shares the scratch of its steps.
    """

    def __init__(self, tower: Tower, stage: Stage) -> None:
        self._tower, self._stage, self._width = tower, stage, stage.network.head.shape[1]
        self._states = mutable(stage.device, F32, stage.rows, 1 + tower.depth, self._width)
        self._mask = mutable(stage.device, F32, stage.rows, 1)
        self._kept: OrderedDict[int, NDArray[np.float32]] = OrderedDict()
        self._inputs: dict[int, Tensor] = {}  # the tower's, each as large as any tile has needed

    def prepare(self) -> None:
        """Uploads the states for the step that the stage has described."""
        batch = self._stage.batch
        if batch.shape.images:
            states = np.zeros((batch.shape.tokens, (1 + self._tower.depth) * self._width), np.float32)
            mask = np.zeros(len(states), np.float32)
            for row, image, indexes in batch.images:
                rows = slice(row, row + len(indexes))
                states[rows] = self._encoded(image)[indexes.start - image.start :][: len(indexes)]
                mask[rows] = 1
            overwrite(self._states, states.data)
            overwrite(self._mask, mask.data)

    def of_step(self) -> Pictured | None:
        shape = self._stage.batch.shape
        return Pictured(self._mask[: shape.tokens], self._states[: shape.tokens]) if shape.images else None

    def _encoded(self, image: Image) -> NDArray[np.float32]:
        stage, kept = self._stage, self._kept
        if image.key not in kept:
            inputs = list(starmap(self._uploaded, enumerate(self._tower.inputs(image.tile))))
            kept[image.key] = stage.read(
                *stage.steps.run(lambda: outputs(self._tower.encode(image.tile, *inputs)))
            )
            while len(kept) > 1 and sum(states.nbytes for states in kept.values()) > KEPT_BYTES:
                kept.popitem(last=False)
        kept.move_to_end(image.key)
        return kept[image.key]

    def _uploaded(self, index: int, values: NDArray[Any]) -> Tensor:
        """New buffers for each size of image would pile up in the pool, beyond the model's plan."""
        format = natural_format(values)
        if index not in self._inputs or self._inputs[index].size < values.size:
            self._inputs.pop(index, None)
            self._inputs[index] = mutable(self._stage.device, format, values.size)
        overwrite(self._inputs[index], converted(values, format).data)
        return self._inputs[index][: values.size].reshape(values.shape)

    def trace(self) -> None:
        """Makes the calls that encode the largest tile. It must be traced, not run."""
        tile, device = self._tower.largest_tile(), self._stage.device
        inputs = (
            mutable(device, natural_format(values), *values.shape) for values in self._tower.inputs(tile)
        )
        self._tower.encode(tile, *inputs)
