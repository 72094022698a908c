"""Weights, references and forced kernel variants that the tests share."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.signal import correlate

import cera_wgpu as cw
from cera_wgpu.formats.table import FORMATS, lookup
from cera_wgpu.kernels.few_row import FewRow
from cera_wgpu.kernels.short_matrix import ShortMatrix
from cera_wgpu.kernels.staged import Matrix, Tiled
from cera_wgpu.ops.launch import forcing
from cera_wgpu.planning import defaults
from cera_wgpu.planning.problem import Choice
from cera_wgpu.tuning.reference import BOUNDS, RandomWeights, matmul_error

DATA = Path(__file__).parent / "data"
LAYER = Path(__file__).parents[1] / "examples/data/smollm2_layer.gguf"
DTYPES = [name for name in FORMATS if name != "i32"]
QUANTIZED = [name for name in DTYPES if FORMATS[name].quantized]
PRECISIONS = ("exact", "fast")
LARGE_GPU = {"cpu": False, "cores": 132, "registers": None, "shared_bytes": 48 << 10}  # fields of a profile


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def bytelike(*shape):
    """Rows in which each 32 values are signed bytes, one of them the largest, times a power of two."""
    rng = np.random.default_rng(shape)
    runs = rng.integers(-127, 128, (*shape[:-1], shape[-1] // 32, 32))
    runs[..., 5] = -127
    return (runs * 2.0 ** rng.integers(-8, -5, (*runs.shape[:-1], 1))).reshape(shape).astype(np.float32)


def weights(dtype, *shape, seed=0, device=None):
    """A random Tensor, and its values in float64 by gguf's dequantizer."""
    w = RandomWeights(lookup(dtype), shape, seed)
    return cw.from_blocks(w.blocks, dtype, shape, device=device), w.values()


def assert_product(y, x, w, precision="exact"):
    """y is x @ w.mT within the promised bound."""
    y = np.asarray(y)
    assert y.dtype == np.float32
    assert y.shape == (*np.broadcast_shapes(x.shape[:-2], w.shape[:-2]), x.shape[-2], w.shape[-2])
    assert matmul_error(y, x, w) <= BOUNDS[precision]


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}


def _few_row(rows, rounding, splits=1):
    return lambda form, device: Choice(
        FewRow(form, False, rows, 8, 1 + (rows > 1), 4, 1 + (rows == 1), rounding), splits
    )


def _tiled(int8, buffers=1, splits=1):
    tile_k = 64 if int8 else 16
    return lambda form, device: Choice(Tiled(form, False, 16, 32, tile_k, buffers, 2, 2, int8), splits)


def _short_matrix(*settings, splits=1):
    return lambda form, device: (
        device.matrix and Choice(ShortMatrix(form, False, *settings, device.matrix), splits)
    )


def _matrix(tile, groups, buffers=1, prefetch=1, splits=1, prepared=False):
    return lambda form, device: (
        device.matrix
        and Choice(Matrix(form, False, *tile, buffers, *groups, device.matrix, prefetch, prepared), splits)
    )


# name: (precision, the choice). The tiles are small, because a CPU adapter compiles large ones slowly.
VARIANTS = {
    "gemv": ("exact", _few_row(1, "none")),
    "gemv-inline": ("fast", _few_row(1, "inline")),
    "few_row": ("exact", _few_row(2, "none")),
    "few_row-int8": ("fast", _few_row(4, "before")),
    "few_row-inline": ("fast", _few_row(2, "inline")),
    "tiled": ("exact", _tiled(False)),
    "tiled-int8": ("fast", _tiled(True)),
    "matrix": ("fast", _matrix((32, 32, 32), (2, 2, 1))),
    "matrix-few_row": ("fast", _matrix((16, 16, 64), (1, 1, 4))),
}
SETTINGS = {
    "gemv-int8": ("fast", _few_row(1, "before")),
    "gemv-split": ("exact", _few_row(1, "none", splits=3)),
    "few_row-split": ("fast", _few_row(4, "before", splits=2)),
    "tiled-split-double": ("exact", _tiled(False, buffers=2, splits=3)),
    "tiled-int8-double": ("fast", _tiled(True, buffers=2)),
    "classic": ("exact", lambda form, device: Choice(Tiled(form, False, 64, 64, 16, 1, 4, 4, False))),
    "matrix-double": ("fast", _matrix((32, 32, 32), (1, 2, 2), buffers=2)),
    "matrix-prefetch": ("fast", _matrix((16, 16, 32), (2, 2, 1), prefetch=2, splits=3)),
}
SPECIAL = {  # which suit only some operands
    "short_matrix": ("fast", _short_matrix(8, 32, 4, 1, True)),
    "short_matrix-split": ("fast", _short_matrix(16, 32, 2, 1, False, splits=2)),
    "short_matrix-tall": ("fast", _short_matrix(32, 32, 2, 1, False)),
    "matrix-prepared": ("fast", _matrix((32, 32, 32), (2, 2, 1), prepared=True)),
    "matrix-tall": ("fast", _matrix((48, 32, 32), (1, 2, 1), prefetch=2, splits=2)),
    "matrix-wide": ("fast", _matrix((32, 96, 32), (2, 2, 1), prepared=True)),
}


def rows_for(variant, *counts):
    """The row counts that a variant can take."""
    return [1] if variant.startswith("gemv") else list(counts)


@contextmanager
def forced(variant):
    """Runs matmuls on one variant, and gives its precision. Skips where it does not apply."""
    precision, choose = (VARIANTS | SETTINGS | SPECIAL)[variant]

    def chooser(problem, device):
        choice = choose(problem.form, device)
        if not choice or not problem.allows(choice.kernel, device):
            pytest.skip(f"{variant} does not apply to this device or format")
        return choice

    with forcing(chooser):
        yield precision


def as_on_a_gpu(**limits):
    """Gives a CPU adapter the kernels that a GPU gets."""
    return forcing(lambda problem, device: defaults.choose(problem, replace(device, **LARGE_GPU, **limits)))


def convolved(x, w, bias=None, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1):
    """conv2d in float64, by SciPy."""
    x = np.pad(x.astype(np.float64), ((0, 0), (0, 0), (padding[0],) * 2, (padding[1],) * 2))
    dilated = np.zeros((*w.shape[:2], *((size - 1) * step + 1 for size, step in zip(w.shape[2:], dilation))))
    dilated[..., :: dilation[0], :: dilation[1]] = w
    parts = np.split(x, groups, axis=1)
    channels = [
        correlate(parts[i * groups // len(w)], taps[None], "valid", "direct")
        for i, taps in enumerate(dilated)
    ]
    y = np.concatenate(channels, axis=1)[..., :: stride[0], :: stride[1]]
    return y if bias is None else y + bias[:, None, None]


def normed(x, gains, eps=1e-5):
    x = x.astype(np.float64)
    return x / np.sqrt((x * x).sum(axis=-1, keepdims=True) / x.shape[-1] + eps) * gains


def rotated(x, position, frequencies, pairing):
    """RoPE in float64, for x of shape (tokens, heads, size)."""
    half = x.shape[-1] // 2
    a, b = (
        (np.s_[..., ::2], np.s_[..., 1::2])
        if pairing == "adjacent"
        else (np.s_[..., :half], np.s_[..., half:])
    )
    turned = (x[a] + 1j * x[b]) * np.exp(1j * (position + np.arange(len(x)))[:, None, None] * frequencies)
    y = np.empty(x.shape)
    y[a], y[b] = turned.real, turned.imag
    return y
