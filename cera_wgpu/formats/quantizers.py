"""Floats to GGML's bytes."""

from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError
from cera_wgpu.formats.table import Format


def encode(values: NDArray[np.float32], format: Format) -> NDArray[np.uint8]:
    """GGML's bytes of `values`, flat."""
    return gguf.quantize(values, gguf.GGMLQuantizationType(format.ggml_id)).reshape(-1).view(np.uint8)


def check_finite(values: NDArray[Any], format: Format) -> None:
    if not np.isfinite(values).all():
        raise FormatError(f"cannot quantize NaN or infinity to {format}")
