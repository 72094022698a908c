"""What `selftest` runs: calls that reach each kernel, with what NumPy says they give."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cera_wgpu import nn
from cera_wgpu.errors import FormatError
from cera_wgpu.formats.table import FORMATS, I32
from cera_wgpu.ops.conv2d import conv2d
from cera_wgpu.ops.linear import linear
from cera_wgpu.ops.matmul import matmul
from cera_wgpu.ops.take import take
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Tensor, array, from_blocks
from cera_wgpu.tuning.reference import BOUNDS, RandomWeights

Prepared = tuple[Callable[[], Tensor], NDArray[Any]]
"""A call, and its result in float64."""

# Ragged counts of rows, one in each class that planning tells apart.
_SIZES = {"1 row": (1,), "few": (3, 2, 7, 13), "many": (150, 27, 50, 100, 300)}
COLUMNS = (*(f"{size} {precision}" for precision in BOUNDS for size in _SIZES), "other")


class Inputs:
    """Random operands on a device. Each case has its own, so that a stale result cannot pass."""

    def __init__(self, device: Device, seed: str) -> None:
        self.device, self._rng = device, np.random.default_rng(list(seed.encode()))

    def normal(self, *shape: int, mean: float = 0, spread: float = 1) -> tuple[Tensor, NDArray[np.float64]]:
        values = self._rng.normal(mean, spread, shape).astype(np.float32)
        return array(values, device=self.device), values.astype(np.float64)


@dataclass(frozen=True)
class Case:
    row: str
    column: str
    label: str
    bound: float
    prepare: Callable[[Inputs], Prepared]


def cases(rows: Sequence[str], full: bool) -> list[Case]:
    every = list(_cases(full))
    known, wanted = dict.fromkeys(case.row for case in every), [row.lower() for row in rows]
    if unknown := [row for row in wanted if row not in known]:
        raise FormatError(f"selftest has no row {unknown[0]!r}; its rows are {', '.join(known)}")
    return [case for case in every if case.row in (wanted or known)]


def _cases(full: bool) -> Iterator[Case]:
    """Each format meets each body. Unless `full`, the formats take turns at the sizes of a body."""
    exact = BOUNDS["exact"]
    dtypes = [name for name, format in FORMATS.items() if format is not I32]
    for turn, dtype in enumerate(dtypes):
        for precision, (size, counts) in product(BOUNDS, _SIZES.items()):
            for m in counts if full else [counts[turn % len(counts)]]:
                prepare = partial(_linear, dtype, m, precision)
                yield Case(dtype, f"{size} {precision}", f"M={m} {precision}", BOUNDS[precision], prepare)
        yield Case(dtype, "other", "take", exact, partial(_take, dtype))
    for (row, prepare_product, slack), precision, (size, counts) in product(
        _PRODUCTS, BOUNDS, _SIZES.items()
    ):
        for m in counts if full else counts[:1]:
            prepare = partial(prepare_product, m, precision)
            yield Case(row, f"{size} {precision}", f"M={m} {precision}", slack * BOUNDS[precision], prepare)
    yield Case("matmul", "other", "small matrices", exact, _small_matrices)
    for window, groups in (3, 1), (1, 1), (3, 32):
        label = f"{window}x{window} in {groups} groups"
        yield Case("conv2d", "other", label, exact, partial(_convolution, window, groups))
    for (dtype, bound), tokens in product((("f32", exact), ("f16", 5e-3)), (1, 70)):
        label = f"{tokens} tokens, {dtype} cache"
        yield Case("attention", "other", label, bound, partial(_attention, dtype, tokens))
    for name in _ALONG_ROWS:
        yield Case(name, "other", "rows of 5000", exact, partial(_along_rows, name))


@lru_cache(maxsize=2)
def _weights(device: Device, dtype: str, seed: int = 0) -> tuple[Tensor, NDArray[np.float64]]:
    """On a GPU, large enough to keep many workgroups in flight."""
    shape = (205, 768) if device.adapter.kind == "cpu" else (2093, 2304)
    w = RandomWeights(FORMATS[dtype], shape, seed)
    return from_blocks(w.blocks, dtype, shape, device=device), w.values()


def _linear(dtype: str, m: int, precision: str, inputs: Inputs) -> Prepared:
    w, values = _weights(inputs.device, dtype)
    x, rows = inputs.normal(m, w.shape[1])
    repeats = 1
    if inputs.device.adapter.kind != "cpu" and precision == "fast" and 4 < m <= 32:
        repeats = 8  # these counts have kernels of their own only with a larger weight
        shape = (repeats * w.shape[0], w.shape[1])
        w = from_blocks(w.to_blocks() * repeats, dtype, shape, device=inputs.device)
    return partial(linear, x, w, precision=precision), np.tile(rows @ values.T, repeats)


def _take(dtype: str, inputs: Inputs) -> Prepared:
    w, values = _weights(inputs.device, dtype)
    rows = [len(values) - 1, 0, 9]
    return partial(take, w, rows), values[rows]


def _silu(x: NDArray[Any]) -> Any:
    return x * np.exp(-np.logaddexp(0, -x))


def _normed(x: NDArray[Any], gains: NDArray[Any]) -> Any:
    return x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + 1e-5) * gains


def _epilogue(m: int, precision: str, inputs: Inputs) -> Prepared:
    w, values = _weights(inputs.device, "q4_0")
    n, k = w.shape
    (x, rows), (bias, b), (residual, r) = inputs.normal(m, k), inputs.normal(n), inputs.normal(m, n)
    call = partial(linear, x, w, bias, activation="gelu", residual=residual, precision=precision)
    y = rows @ values.T + b
    return call, y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))) + r


def _normed_linear(m: int, precision: str, inputs: Inputs) -> Prepared:
    w, values = _weights(inputs.device, "q4_0")
    (x, rows), (gains, g) = inputs.normal(m, w.shape[1]), inputs.normal(w.shape[1], mean=1, spread=0.2)
    return partial(nn.normed_linear, x, gains, w, precision=precision), _normed(rows, g) @ values.T


def _swiglu(m: int, precision: str, inputs: Inputs) -> Prepared:
    (gate, gate_values), (up, up_values) = _weights(inputs.device, "q4_0"), _weights(inputs.device, "q4_0", 1)
    (x, rows), (gains, g) = inputs.normal(m, gate.shape[1]), inputs.normal(gate.shape[1], mean=1, spread=0.2)
    rows = _normed(rows, g)
    expected = _silu(rows @ gate_values.T) * (rows @ up_values.T)
    return partial(nn.normed_swiglu, x, gains, gate, up, precision=precision), expected


def _batched(m: int, precision: str, inputs: Inputs) -> Prepared:
    (a, a_values), (b, b_values) = inputs.normal(3, m, 301), inputs.normal(3, 301, 133)
    return partial(matmul, a, b, precision=precision), a_values @ b_values


# Each with a factor on its bound: the promise is for a product, and an activation can drop most of one.
_PRODUCTS = (
    ("epilogue", _epilogue, 3),
    ("normed", _normed_linear, 1),
    ("swiglu", _swiglu, 3),
    ("matmul", _batched, 1),
)


def _small_matrices(inputs: Inputs) -> Prepared:
    (a, a_values), (b, b_values) = inputs.normal(50, 4, 4), inputs.normal(50, 4, 4)
    return lambda: matmul(a, b).reshape(-1), (a_values @ b_values).reshape(-1)


def _convolution(window: int, groups: int, inputs: Inputs) -> Prepared:
    (x, image), (w, taps) = inputs.normal(32, 19, 70), inputs.normal(96, 32 // groups, window, window)
    padded = np.pad(image, ((0, 0), (1, 1), (1, 1)))
    patches = sliding_window_view(padded.reshape(groups, -1, *padded.shape[1:]), (window, window), (2, 3))
    expected = np.einsum("gchwij,gocij->gohw", patches, taps.reshape(groups, -1, *taps.shape[1:]))
    return partial(conv2d, x, w, padding=1, groups=groups), expected.reshape(96, *expected.shape[2:])


def _rotated(x: NDArray[Any]) -> Any:
    """RoPE of (tokens, heads, size), with adjacent pairs."""
    frequencies = 10000.0 ** (-np.arange(0, x.shape[2], 2) / x.shape[2])
    turns = np.exp(1j * np.arange(len(x))[:, None, None] * frequencies)
    return (np.ascontiguousarray(x).view(np.complex128) * turns).view(np.float64)


def _attention(dtype: str, tokens: int, inputs: Inputs) -> Prepared:
    """Four query heads and one KV head, after a prompt."""
    prompt, size, device = 130, 64, inputs.device
    (earlier, first), (later, last) = inputs.normal(prompt, 6, size), inputs.normal(tokens, 6, size)
    cache, rope = nn.KVCache(1, size, 512, dtype=dtype, device=device), nn.Rope(size, device=device)
    nn.attention(cache, earlier, rope=rope)
    cache.advance(prompt)
    heads = np.concatenate([first, last])
    turned = _rotated(heads)
    scores = np.einsum("qhd,kd->hqk", turned[prompt:, :4], turned[:, 4]) / size**0.5
    shares = _softmax(np.where(np.tri(tokens, len(heads), prompt, dtype=bool), scores, -np.inf))
    return partial(nn.attention, cache, later, rope=rope), np.einsum("hqk,kd->qhd", shares, heads[:, 5])


def _softmax(x: NDArray[Any]) -> Any:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


# Each takes a matrix and a row: ours, and then NumPy's.
_ALONG_ROWS: dict[str, tuple[Callable[..., Tensor], Callable[..., Any]]] = {
    "elementwise": (lambda x, row: x * x + row, lambda x, row: x * x + row),
    "rms_norm": (nn.rms_norm, _normed),
    "softmax": (lambda x, _: nn.softmax(x), lambda x, _: _softmax(x)),
    "argmax": (lambda x, _: nn.argmax(x), lambda x, _: x.argmax(axis=-1)),
    "rope": (
        lambda x, _: nn.Rope(100, device=x.device)(x.reshape(5, 50, 100)),
        lambda x, _: _rotated(x.reshape(5, 50, 100)),
    ),
}


def _along_rows(name: str, inputs: Inputs) -> Prepared:
    (x, values), (row, row_values) = inputs.normal(5, 5000), inputs.normal(5000)
    ours, numpys = _ALONG_ROWS[name]
    return partial(ours, x, row), numpys(values, row_values)
