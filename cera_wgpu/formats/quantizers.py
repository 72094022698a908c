"""Floats to GGML's bytes."""

import gguf
import numpy as np
from numpy.typing import NDArray

from cera_wgpu.formats.table import Format


def encode(values: NDArray[np.float32], format: Format) -> NDArray[np.uint8]:
    """GGML's bytes of `values`, flat."""
    return gguf.quantize(values, gguf.GGMLQuantizationType(format.ggml_id)).reshape(-1).view(np.uint8)
