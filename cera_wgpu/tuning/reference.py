"""What kernels are checked with: random weights, float64 functions, and the measure of error."""

from functools import cache
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from cera_wgpu.formats.table import BF16, F16, F32, Format

BOUNDS = {"exact": 1e-5, "fast": 1e-2}
_BLOCKS = 1024


@np.errstate(all="ignore")
def dequantize(blocks: NDArray[np.uint8], format: Format) -> NDArray[np.float32]:
    """(count, block) values of (count, block_bytes) bytes, by gguf's code wherever it has the format."""
    if format.name not in ("q1_0", "q2_0"):
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType(format.ggml_id)).reshape(len(blocks), -1)
    d = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    steps = 2 * bits - 1 if format.name == "q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    values: NDArray[np.float32] = d * steps
    return values


def _centre(blocks: NDArray[np.uint8], format: Format, rms: float, rng: np.random.Generator) -> None:
    """Sets each block's scale and offset, since random ones almost never balance."""
    at = next(plane.offset for plane in format.planes if plane.name in ("dm", "header"))
    pair = blocks[:, at : at + 4].view(np.float16)
    pair[:] = 1, 0
    scaled = dequantize(blocks, format)
    pair[:] = 0, 1
    shifted = dequantize(blocks, format)
    ratio = -scaled.mean(axis=1) / shifted.mean(axis=1) * rng.uniform(0.85, 1.15, len(blocks))
    d = rng.uniform(-1.5, 1.5, len(blocks)) * rms / (scaled + ratio[:, None] * shifted).std(axis=1)
    pair[:] = np.stack([d, d * ratio], axis=1)


def _steadiest(values: NDArray[np.float32]) -> NDArray[np.intp]:
    """The blocks whose mean is nearest 0 and whose power nearest 1, so that a long chain keeps its size."""
    power, mean = np.square(values).mean(axis=1) - 1, 4 * values.mean(axis=1)
    left = np.arange(len(values))
    while len(left) > _BLOCKS:
        worst = (abs(power.cumsum()[-1] - power) + abs(mean.cumsum()[-1] - mean)).argmin()
        power, mean, left = (np.delete(each, worst) for each in (power, mean, left))
    return left


@cache
@np.errstate(all="ignore")
def random_blocks(format: Format, rms: float) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Blocks and their values. Quantized ones are random bytes, which reach every code.

    Those are kept that resemble trained weights: of like size, and about as often negative as positive.
    """
    rng = np.random.default_rng(format.ggml_id)
    if not format.quantized:
        values = rng.standard_normal((_BLOCKS, 1), np.float32)
        values = (values - values.mean()) * (rms / values.std())
        encoded = {F32: values, F16: values.astype(np.float16), BF16: values.view(np.uint16)[:, 1:].copy()}
        return encoded[format].view(np.uint8), dequantize(encoded[format].view(np.uint8), format)
    kept = np.empty((0, format.block_bytes), np.uint8)
    while len(kept) < _BLOCKS * 3 // 2:
        blocks = rng.integers(0, 256, (8 * _BLOCKS, format.block_bytes), np.uint8)
        if format.name == "nvfp4":  # four random scales are seldom alike, and they have no sign
            blocks[:, 0] %= 128
            blocks[:, 1:4] = blocks[:, :1] ^ blocks[:, 1:4] % 4
        if format.offsets:
            _centre(blocks, format, rms, rng)
        values = dequantize(blocks, format)
        size, mean = values.std(axis=1), values.mean(axis=1)
        kept = np.concatenate([kept, blocks[(abs(size - rms) <= rms / 2) & (abs(mean) < size / 2)]])
    kept = kept[_steadiest(dequantize(kept, format) / rms)]
    return kept, dequantize(kept, format)


class RandomWeights:
    """A weight of any size, drawn from a thousand random blocks so that it is quick to make."""

    def __init__(self, format: Format, shape: tuple[int, ...], seed: int = 0, rms: float = 0.5) -> None:
        self._blocks, self._values = random_blocks(format, rms)
        counts = (*shape[:-1], shape[-1] // format.block)
        self._picks = np.random.default_rng(seed).integers(0, _BLOCKS, counts, np.int16)
        self.format, self.shape = format, shape

    @property
    def blocks(self) -> NDArray[np.uint8]:
        return np.take(self._blocks, self._picks.reshape(-1), axis=0).reshape(-1)

    def values(self, rows: Any = ...) -> NDArray[np.float64]:
        picks = self._picks[rows]
        values: NDArray[np.float64] = np.take(self._values.astype(np.float64), picks, axis=0)
        return values.reshape(*picks.shape[:-1], self.shape[-1])


def normed(x: NDArray[Any], weight: NDArray[Any]) -> Any:
    return x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + 1e-5) * weight


def silu(x: NDArray[Any]) -> Any:
    return x * np.exp(-np.logaddexp(0, -x))


def softmax(x: NDArray[Any]) -> Any:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def rotated(x: NDArray[Any], positions: NDArray[Any], pairing: str = "adjacent") -> NDArray[np.float64]:
    """RoPE of (tokens, heads, size), with a base of 10000."""
    size, result = x.shape[2], np.empty(x.shape)
    halves = np.s_[..., : size // 2], np.s_[..., size // 2 :]
    a, b = (np.s_[..., ::2], np.s_[..., 1::2]) if pairing == "adjacent" else halves
    turned = (x[a] + 1j * x[b]) * np.exp(
        1j * positions[:, None, None] * 10000.0 ** (-np.arange(0, size, 2) / size)
    )
    result[a], result[b] = turned.real, turned.imag
    return result


def row_error(y: NDArray[Any], reference: NDArray[Any], floor: NDArray[Any] | float = 0.0) -> float:
    """The largest ‖y − ref‖ / max(‖ref‖, floor) of any row. NaN counts as infinite."""
    if not reference.size:
        return 0.0
    divisor = np.maximum(np.maximum(np.linalg.norm(reference, axis=-1), floor), np.finfo(np.float64).tiny)
    with np.errstate(over="ignore"):
        errors = np.linalg.norm(y - reference, axis=-1) / divisor
    return float(np.where(np.isnan(errors), np.inf, errors).max())


def matmul_error(y: NDArray[Any], x: NDArray[Any], w: NDArray[Any]) -> float:
    """The error of y = x @ w.mT, to be held against BOUNDS. Narrow rows can cancel, and get more room."""
    x, w = x.astype(np.float64), w.astype(np.float64)
    if w.shape[-2] >= 64:
        return row_error(y, x @ w.mT)
    floor = (
        np.linalg.norm(x, axis=-1) * np.linalg.norm(w, axis=(-2, -1))[..., None] / max(x.shape[-1], 1) ** 0.5
    )
    return row_error(y, x @ w.mT, floor) / 3
