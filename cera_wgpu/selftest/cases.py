"""What `selftest` runs: calls that reach each kernel, with what NumPy says they give."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cera_wgpu import nn
from cera_wgpu.errors import FormatError, did_you_mean
from cera_wgpu.formats.table import FORMATS, I32
from cera_wgpu.model_ops.fused import normed_projections
from cera_wgpu.ops.conv2d import conv2d
from cera_wgpu.ops.expert_linear import expert_linear
from cera_wgpu.ops.launch import rotating
from cera_wgpu.ops.linear import linear
from cera_wgpu.ops.matmul import matmul
from cera_wgpu.ops.take import take
from cera_wgpu.planning import rotation
from cera_wgpu.runtime.device import Device
from cera_wgpu.selftest.attention import attention_cases
from cera_wgpu.selftest.general import OPERATIONS, general_cases
from cera_wgpu.selftest.latent import latent_cases
from cera_wgpu.selftest.layers import LAYERS, layer_cases
from cera_wgpu.selftest.survey import RMS, Case, Check, Inputs, against, cover
from cera_wgpu.tuning.reference import BOUNDS, normed, rotated, row_error, silu, softmax

_CLASSES = {"1 row": (1,), "few": (3, 2, 7, 13), "many": (150, 27, 50, 100, 300)}  # ragged counts of rows
COLUMNS = (*(f"{size} {precision}" for precision in BOUNDS for size in _CLASSES), "other")
_QUANTIZED = [name for name, format in FORMATS.items() if format.quantized]
_FLOATS = [name for name, format in FORMATS.items() if not format.quantized and format is not I32]
_ROTATED = (*rotation.FORMATS, "swiglu")

# The grid on which planning is asked. N is ragged too, and K has both odd and even multiples of each power.
_M = (1, 2, 3, 4, 5, 6, 7, 13, 27, 41, 50, 73, 90, 100, 150, 300, 1030)
_N = (77, 205, 525, 1037, 1040, 2093, 4109, 8205, 16397, 65549, 151949)
_K = (7, 32, 64, 96, 128, 256, 512, 768, 1024, 1280, 2048, 2304, 4096, 4352, 8192, 16640, 131328)


def cases(device: Device, rows: Sequence[str], full: bool) -> list[Case]:
    """The cases of these rows of the table, or of all, in the table's order."""
    known = [*_FLOATS, *_QUANTIZED, *_FUSED, "conv2d", "attention", "latent", *OPERATIONS, *LAYERS]
    wanted = [row.lower() for row in rows] or known
    if unknown := [row for row in wanted if row not in known]:
        near = did_you_mean(unknown[0], known)
        raise FormatError(f"selftest has no row {unknown[0]!r}{near}; its rows are {', '.join(known)}")
    found = [case.planned(device) for case in _others() if case.row in wanted]
    found += [*latent_cases(device.profile.cpu), *layer_cases()]
    for group in _FLOATS, _QUANTIZED, *([row] for row in _FUSED):
        if asked := [row for row in group if row in wanted]:
            found += _matmuls(device, asked if full else group, full)
    if rotation.doubles_the_rate(device.profile) and any(row in wanted for row in _ROTATED):
        found += _rotated(device)
    if "attention" in wanted:
        found += attention_cases(device, "attention", full)
    if "conv2d" in wanted:
        found += _convolutions(device, full)
    found += [case for row in OPERATIONS if row in wanted for case in general_cases(device, row, full)]
    return sorted((case for case in found if case.row in wanted), key=lambda case: known.index(case.row))


def _others() -> Iterator[Case]:
    exact = BOUNDS["exact"]
    for dtype in *_FLOATS, *_QUANTIZED:
        yield Case(dtype, "other", "take", exact, partial(_take, dtype))
    yield Case("matmul", "other", "small matrices", exact, _small_matrices)
    for dtype, bound, tokens in ("f32", exact, 70), ("f16", 5e-3, 1):
        label = f"{tokens} tokens, {dtype} KVCache"
        yield Case("attention", "other", label, bound, partial(_attention, dtype, tokens))


def _rotated(device: Device) -> list[Case]:
    """The matmuls of a model's long prompts."""

    def prepare(case: Case, inputs: Inputs) -> Check:
        call, error = case.prepare(inputs)

        def rotated() -> Any:
            with rotating():
                return call()

        return Check(rotated, error)

    def case_for(m: int, n: int, row: str) -> Case:
        case = _matmul(m, n, 1280, "fast", row)
        label, bound = f"{case.label}, rotated", 3 * case.bound
        return replace(case, column="other", label=label, bound=bound, prepare=partial(prepare, case))

    fewest = rotation.FEWEST_ROWS + 3
    first = [case_for(fewest, n, row) for row, n in product(_ROTATED, (525, 4108))]
    sizes = (partial(case_for, m, n) for m, n in product((fewest, 1021), range(508, 8192, 512)))
    return cover(device, rotation.FORMATS, first, sizes, full=False)


def _matmuls(device: Device, rows: Sequence[str], full: bool) -> list[Case]:
    """A case for each cell of the table, on a GPU with many workgroups in flight, and then the rest."""
    cpu = device.profile.cpu
    first = [
        _matmul(counts[turn % len(counts)], *((205, 768) if cpu else (2093, 2304)), precision, row)
        for turn, row in enumerate(rows)
        for precision, counts in product(BOUNDS, _CLASSES.values())
    ]
    if rows[0] == "joined" and not cpu:  # as wide as a model's Q, K and V, which get other kernels
        first += [_matmul(m, 5133, 2304, "fast", "joined") for m in (4, 13, 27, 50)]
    # The formats' rows reach the kernel settings of these.
    if not full and rows[0] in ("epilogue", "normed", "joined"):
        return [case.planned(device) for case in first]
    largest = 1 << (24 if cpu else 26 if rows[0] in (*_FLOATS, "matmul") else 28)  # elements of a matrix
    grid = (size for size in product(_M, _N, _K) if prod(size) // min(size) <= largest)
    grid = (size for size in grid if not cpu or size[1] == _N[0])  # a CPU has time only for narrow weights
    sizes = (partial(_matmul, *size, precision) for size in sorted(grid, key=prod) for precision in BOUNDS)
    return cover(device, rows, first, sizes, full)


def _matmul(m: int, n: int, k: int, precision: str, row: str) -> Case:
    prepare, slack = _FUSED.get(row) or (partial(_linear, row), 1)
    column = f"{'1 row' if m == 1 else 'few' if m <= 16 else 'many'} {precision}"
    label = f"M={m} N={n} K={k} {precision}"
    return Case(row, column, label, slack * BOUNDS[precision], partial(prepare, m, n, k, precision))


def _linear(dtype: str, m: int, n: int, k: int, precision: str, inputs: Inputs) -> Check:
    (w, values), (x, rows) = inputs.weights(dtype, n, k), inputs.normal(m, k)
    checked = np.s_[:, inputs.rows_to_check(n, k)]
    return against(partial(linear, x, w, precision=precision), lambda: rows @ values.T, checked)


def _take(dtype: str, inputs: Inputs) -> Check:
    w, values = inputs.weights(dtype, 205, 768)
    return against(partial(take, w, [204, 0, 9]), lambda: values[[204, 0, 9]])


def _gelu(x: NDArray[Any]) -> Any:
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def _gain(k: int) -> float:
    """The size of inputs that gives sums of about 1, where an activation bends and a bias matters."""
    return float(1 / (RMS * k**0.5))


def _epilogue(m: int, n: int, k: int, precision: str, inputs: Inputs) -> Check:
    (w, values), checked = inputs.weights("q4_0", n, k), np.s_[..., inputs.rows_to_check(n, k)]
    (x, rows), (bias, b), (residual, r) = (
        inputs.normal(m, k, spread=_gain(k)),
        inputs.normal(n),
        inputs.normal(m, n),
    )
    call = partial(linear, x, w, bias, activation="gelu", residual=residual, precision=precision)
    return against(call, lambda: _gelu(rows @ values.T + b[checked]) + r[checked], checked)


def _normed_linear(m: int, n: int, k: int, precision: str, inputs: Inputs) -> Check:
    (w, values), checked = inputs.weights("q4_0", n, k), np.s_[:, inputs.rows_to_check(n, k)]
    (x, rows), (norm, g) = inputs.normal(m, k), inputs.normal(k, mean=1, spread=0.2)
    call = partial(nn.normed_linear, x, norm, w, precision=precision)
    return against(call, lambda: normed(rows, g) @ values.T, checked)


def _joined(m: int, n: int, k: int, precision: str, inputs: Inputs) -> Check:
    """Q4_K_M's Q and K, and its V."""
    first = n * 3 // 4 // 128 * 128 or 64
    (w, values), (tail, tail_values) = inputs.weights("q4_k", first, k), inputs.weights("q6_k", n - first, k)
    (x, rows), (norm, g) = inputs.normal(m, k), inputs.normal(k, mean=1, spread=0.2)
    checked = np.r_[inputs.rows_to_check(first, k), first + inputs.rows_to_check(n - first, k)]
    call = partial(normed_projections, x, norm, (w, tail), precision=precision)
    return against(call, lambda: normed(rows, g) @ np.vstack([values, tail_values]).T, np.s_[:, checked])


def _swiglu(m: int, n: int, k: int, precision: str, inputs: Inputs) -> Check:
    (gate, gate_values), (up, up_values) = inputs.weights("q4_0", n, k), inputs.weights("q4_0", n, k)
    (x, rows), (norm, g) = inputs.normal(m, k), inputs.normal(k, mean=_gain(k), spread=0.2 * _gain(k))

    def expected() -> Any:
        return silu(normed(rows, g) @ gate_values.T) * (normed(rows, g) @ up_values.T)

    call = partial(nn.normed_swiglu, x, norm, gate, up, precision=precision)
    return against(call, expected, np.s_[:, inputs.rows_to_check(n, k)])


def _batched(m: int, n: int, k: int, precision: str, inputs: Inputs) -> Check:
    (a, a_values), (b, b_values) = inputs.normal(2, m, k + 1), inputs.normal(2, k + 1, n)
    return against(partial(matmul, a, b, precision=precision), lambda: a_values @ b_values)


def _experts(m: int, n: int, k: int, precision: str, inputs: Inputs) -> Check:
    """Each row goes to two of eight experts, which share the N columns."""
    n = n // 8 + 64
    (w, values), (x, rows) = inputs.weights("q4_0", 8 * n, k), inputs.normal(m, k)
    ids = np.random.default_rng(m).integers(0, 8, (m, 2))

    def error(result: NDArray[Any]) -> float:
        experts, columns = np.divmod(inputs.rows_to_check(8 * n, k), n)
        token, choice, row = np.nonzero(ids[..., None] == experts)
        return row_error(result[token, choice, columns[row]], (rows @ values.T)[token, row])

    return Check(partial(expert_linear, x, w.reshape(8, n, k), ids, precision=precision), error)


# Each with a factor on its bound: the promise is for a matmul, and an activation can drop most of one.
_FUSED: dict[str, tuple[Callable[..., Check], int]] = {
    "epilogue": (_epilogue, 3),
    "normed": (_normed_linear, 1),
    "joined": (_joined, 1),
    "swiglu": (_swiglu, 3),
    "matmul": (_batched, 1),
    "experts": (_experts, 1),
}


def _small_matrices(inputs: Inputs) -> Check:
    (a, a_values), (b, b_values) = inputs.normal(50, 4, 4), inputs.normal(50, 4, 4)
    return against(lambda: matmul(a, b).reshape(-1), lambda: (a_values @ b_values).reshape(-1))


def _convolutions(device: Device, full: bool) -> list[Case]:
    def case(channels: int, filters: int, height: int, window: int, groups: int, row: str = "conv2d") -> Case:
        label = f"{channels} to {filters} channels in {groups} groups, {window}x{window}, {height} high"
        return Case(
            row,
            "other",
            label,
            BOUNDS["exact"],
            partial(_convolution, channels, filters, height, window, groups),
        )

    first = [case(32, 96, 19, window, groups) for window, groups in ((3, 1), (1, 1), (3, 32))]
    heights = (3,) if device.profile.cpu else (3, 19, 300)
    grid = sorted(product((1, 32, 128, 1024), (4, 24, 96, 520), heights, (1, 3), (1,)), key=prod)
    return cover(device, ["conv2d"], first, (partial(case, *size) for size in grid), full)


def _convolution(channels: int, filters: int, height: int, window: int, groups: int, inputs: Inputs) -> Check:
    (x, image), (w, taps) = (
        inputs.normal(channels, height, 70),
        inputs.normal(filters, channels // groups, window, window),
    )

    def expected() -> Any:
        padded = np.pad(image, ((0, 0), (1, 1), (1, 1)))
        patches = sliding_window_view(padded.reshape(groups, -1, *padded.shape[1:]), (window, window), (2, 3))
        grouped = taps.reshape(groups, -1, *taps.shape[1:])
        sums = np.einsum("gchwij,gocij->gohw", patches, grouped, optimize=True)
        return sums.reshape(filters, *sums.shape[2:])

    return against(partial(conv2d, x, w, padding=1, groups=groups), expected)


def _attention(dtype: str, tokens: int, inputs: Inputs) -> Check:
    """Four query heads and one KV head, after a prompt."""
    prompt, size, device = 130, 64, inputs.device
    (earlier, first), (later, last) = inputs.normal(prompt, 6, size), inputs.normal(tokens, 6, size)
    cache, rope = nn.KVCache(1, size, 512, dtype=dtype, device=device), nn.Rope(size, device=device)
    nn.attention(cache, earlier, rope=rope)
    cache.advance(prompt)

    def expected() -> Any:
        heads = np.concatenate([first, last])
        turned = rotated(heads, np.arange(len(heads)))
        scores = np.einsum("qhd,kd->hqk", turned[prompt:, :4], turned[:, 4]) / size**0.5
        shares = softmax(np.where(np.tri(tokens, len(heads), prompt, dtype=bool), scores, -np.inf))
        return np.einsum("hqk,kd->qhd", shares, heads[:, 5])

    return against(partial(nn.attention, cache, later, rope=rope), expected)
