"""Quantizes floats to GGML's bytes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError
from cera_wgpu.formats import k_quantizers
from cera_wgpu.formats.k_quantizers import Floats, as_bytes, packed
from cera_wgpu.formats.layout import Bytes
from cera_wgpu.formats.table import BF16, Format

CHUNK = 1 << 16  # values at a time, so that temporaries stay in the CPU's cache
NEGLIGIBLE = 2.0**-125  # below this, gguf's MXFP4 exponent wraps around


class Quantizer(NamedTuple):
    blocks: Callable[[Floats], Bytes]  # (count, block) values to (count, block_bytes) bytes
    scales: slice | None  # the bytes of a block that hold f16 scales


def _by_gguf(name: str, values: Floats) -> Bytes:
    # As one row, because gguf loops over rows in Python.
    data = gguf.quantize(values.reshape(1, -1), gguf.GGMLQuantizationType[name])
    return data.view(np.uint8).reshape(len(values), -1)


def _mxfp4(values: Floats) -> Bytes:
    return _by_gguf("MXFP4", values * (np.abs(values).max(axis=1, keepdims=True) >= NEGLIGIBLE))


def _q1_0(values: Floats) -> Bytes:
    d = np.abs(values).mean(axis=1).astype(np.float16)
    return np.hstack([as_bytes(d), np.packbits(values >= 0, axis=1, bitorder="little")])


def _q2_0(values: Floats) -> Bytes:
    d = np.abs(values).max(axis=1, keepdims=True)
    steps = values * (1 / d)  # NaN in a block of zeros, which fails both comparisons
    codes = np.uint8(1) + (steps >= 0.5) - (steps <= -0.5)
    return np.hstack([as_bytes(d.astype(np.float16)), packed(codes, 2, 1)])


QUANTIZERS = {
    "bf16": Quantizer(partial(_by_gguf, "BF16"), None),
    "q4_0": Quantizer(partial(_by_gguf, "Q4_0"), slice(0, 2)),
    "q4_1": Quantizer(partial(_by_gguf, "Q4_1"), slice(0, 4)),
    "q5_0": Quantizer(partial(_by_gguf, "Q5_0"), slice(0, 2)),
    "q5_1": Quantizer(partial(_by_gguf, "Q5_1"), slice(0, 4)),
    "q8_0": Quantizer(partial(_by_gguf, "Q8_0"), slice(0, 2)),
    "q1_0": Quantizer(_q1_0, slice(0, 2)),
    "q2_0": Quantizer(_q2_0, slice(0, 2)),
    "q4_k": Quantizer(k_quantizers.q4_k, slice(0, 4)),
    "q5_k": Quantizer(k_quantizers.q5_k, slice(0, 4)),
    "q6_k": Quantizer(k_quantizers.q6_k, slice(208, 210)),
    "mxfp4": Quantizer(_mxfp4, None),
    "tq1_0": Quantizer(partial(_by_gguf, "TQ1_0"), slice(52, 54)),
    "tq2_0": Quantizer(partial(_by_gguf, "TQ2_0"), slice(64, 66)),
}


def encode(values: Floats, format: Format) -> Bytes:
    """Returns GGML's bytes of `values` as a vector. Only bf16 accepts NaN and infinity."""
    if format.name not in QUANTIZERS:
        raise FormatError(
            f"cannot quantize to {format}: make such weights with llama.cpp's llama-quantize, and read them "
            f"with load_gguf. The formats that can be made here are {', '.join(QUANTIZERS)}"
        )
    if format.quantized:
        check_finite(values, format)
    blocks, step = values.reshape(-1, format.block), CHUNK // format.block
    result = np.empty((len(blocks), format.block_bytes), np.uint8)
    for start in range(0, len(blocks), step):
        chunk, data = blocks[start : start + step], result[start : start + step]
        # A scale that overflows is found below. One whose reciprocal does is stored as 0, whatever the codes.
        with np.errstate(all="ignore"):
            data[:] = QUANTIZERS[format.name].blocks(chunk)
        if (overflowed := _overflowed(chunk, data, format)).any():
            block = int(overflowed.argmax())
            at = (start + block) * format.block + int(np.abs(chunk[block]).argmax())
            raise FormatError(f"cannot quantize {_value_at(values, at)}: it overflows the range of {format}")
    return result.reshape(-1)


def _overflowed(blocks: Floats, data: Bytes, format: Format) -> NDArray[np.bool_]:
    """Finds the blocks whose values are finite but overflow in this format."""
    lost = np.zeros((len(blocks), 1), np.bool_)
    if format is BF16:
        lost = np.isfinite(blocks) & (data.view(np.uint16) & 0x7FFF == 0x7F80)
    elif scales := QUANTIZERS[format.name].scales:
        lost = ~np.isfinite(data[:, scales].view(np.float16))
    return np.asarray(lost.any(axis=1))


def check_finite(values: NDArray[Any], format: Format) -> None:
    start = 0
    for chunk in np.nditer(values, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=CHUNK):
        if not (finite := np.isfinite(chunk)).all():
            found = _value_at(values, start + int(finite.argmin()))
            raise FormatError(f"cannot quantize NaN or infinity to {format}: found {found}")
        start += finite.size


def _value_at(values: NDArray[Any], flat: int) -> str:
    index = tuple(map(int, np.unravel_index(flat, values.shape)))
    return f"{values[index]:g} at index {index}"
