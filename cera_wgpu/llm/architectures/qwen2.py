"""Qwen2 and Qwen2.5."""

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.llm.decoder import Decoder
from cera_wgpu.llm.loading.weights import Weights


class Qwen2(Decoder):
    """Adds a bias to Q, K and V."""

    def biases(self, weights: Weights, sizes: dict[str, int]) -> list[NDArray[np.float32]]:
        return [weights.values(f"{name}.bias", size) for name, size in sizes.items()]
