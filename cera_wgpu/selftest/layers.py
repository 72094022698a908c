"""The cases of `selftest` for the kernels that only models use."""

from collections.abc import Callable, Iterator
from functools import partial
from math import inf
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cera_wgpu.formats.table import F32, I32
from cera_wgpu.kernels.cache import PAGE
from cera_wgpu.model_ops.batch import Batch, Span
from cera_wgpu.model_ops.buffers import mutable
from cera_wgpu.model_ops.expert_cache import ExpertCache
from cera_wgpu.model_ops.experts import expert_mlp, route
from cera_wgpu.model_ops.joins import add_normed, grouped_norm
from cera_wgpu.model_ops.paged import states_before, store_states
from cera_wgpu.model_ops.recurrent import gated_delta_rule, selective_scan, short_conv
from cera_wgpu.model_ops.router import normed_logits
from cera_wgpu.model_ops.sampling import CHOSEN, RowSettings, encoded, sample
from cera_wgpu.ops.copies import concat
from cera_wgpu.ops.take import take
from cera_wgpu.selftest.low_rank import low_rank_cases
from cera_wgpu.selftest.survey import RMS, Case, Check, Inputs, against
from cera_wgpu.tensor import Tensor, array
from cera_wgpu.tuning.reference import BOUNDS, normed, row_error, silu, softmax

TOKENS = 24
VOCABULARY, DRAWS = 2101, 32


def _sampling(inputs: Inputs) -> Check:
    """Many rows of the same logits, under each filter, each with a seed of its own.

    The draws must stay within a filter's tokens, and take each about as often as its probability says. Each
    row also reports its token's log-probability.
    """
    values = inputs.normal(VOCABULARY)[1].astype(np.float32)
    likeliest = np.linspace(3, VOCABULARY - 1, 4).astype(int)  # in different workgroups' parts
    values[likeliest] = 20 + np.log([0.4, 0.3, 0.2, 0.1])
    # Each filter, and how many of the likeliest tokens it keeps.
    filters = {RowSettings(): 1, RowSettings(1): 4, RowSettings(2, top_k=3): 3, RowSettings(1, top_p=0.6): 2}
    rows = [setting._replace(key=(seed, 1), position=7) for setting in filters for seed in range(DRAWS)]
    data, stages = encoded(rows, len(rows), logprobs=True)
    logits = array(np.tile(values, (len(rows), 1)), device=inputs.device)
    settings = array(np.frombuffer(data, np.int32), device=inputs.device)

    def call() -> Tensor:
        sample(logits, settings, chosen := mutable(inputs.device, I32, len(rows), 4), stages)
        return chosen

    def error(result: NDArray[Any]) -> float:
        chosen = result.view(CHOSEN)[:, 0]
        for ids, (setting, kept) in zip(chosen["id"].reshape(-1, DRAWS), filters.items()):
            counts = (ids == likeliest[:kept, None]).sum(1)
            expected = DRAWS * softmax(values[likeliest[:kept]] / (setting.temperature or 1))
            if counts.sum() < DRAWS or (abs(counts - expected) > 4 * np.sqrt(expected)).any():
                return inf
        return row_error(chosen["logprob"], np.log(softmax(values.astype(np.float64)))[chosen["id"]])

    return Check(call, error)


def _mixture(tokens: int, precision: str, inputs: Inputs) -> Check:
    experts, width = 8, 256
    matrices, values = zip(*(inputs.weights("q4_0", experts * width, width) for _ in range(3)))
    gate, up, down = (w.reshape(experts, width, width) for w in values)
    x, rows = inputs.normal(tokens, width, spread=1 / (RMS * width**0.5))
    (logits, scores), batch = inputs.normal(tokens, experts), _prompt(inputs, tokens)

    def call() -> Tensor:
        stacks = [w.reshape(experts, width, width) for w in matrices]
        return expert_mlp(x, *route(logits, 2, normalize=True, batch=batch), *stacks, precision=precision)

    def expected() -> Any:
        shares = softmax(np.where(scores >= np.sort(scores)[:, -2:-1], scores, -np.inf))
        return np.einsum("me,emn->mn", shares, (silu(rows @ gate.mT) * (rows @ up.mT)) @ down.mT)

    return against(call, expected)


def _router(inputs: Inputs) -> Check:
    (x, rows), (norm, gains), (w, values), (bias, added) = (
        inputs.normal(*shape) for shape in ((3, 2880), (2880,), (32, 2880), (32,))
    )

    def expected() -> Any:
        return np.hstack([50 * (n := normed(rows, gains)), n @ values.T + added])

    def call() -> Tensor:
        n, logits = normed_logits(x, norm, w, bias, 1e-5)
        return concat([50 * n, logits], 1)

    return against(call, expected)


def _expert_cache(inputs: Inputs) -> Check:
    """Steps whose experts drift, so that some stay in the cache and others take the places of old ones.

    Each step reads its experts where the cache says they are. The last one's must all have been let in.
    """
    stack, values = inputs.normal(150, 1028)
    steps = [np.arange(first, first + 8).reshape(1, 8) * 7 % 150 for first in (0, 4, 8, 12, 16, 16, 16)]

    def call() -> Tensor:
        cache, read = ExpertCache([stack], slots=12), []
        copies = cache.copies[0]
        assert copies is not None
        for ids in steps:
            places = cache.admit(array(ids, device=inputs.device))[0]
            read.append(take(concat([stack, copies]), places))
        return concat([*read, take(copies, places - len(stack))])

    return against(call, lambda: values[np.concatenate([*steps, steps[-1]], axis=None)])


def _prompt(inputs: Inputs, tokens: int = TOKENS) -> Batch:
    pages = range(tokens // PAGE + 2)
    batch = Batch(inputs.device, tokens, 1, len(pages), recurrent=True)
    batch.describe([Span([0] * tokens, 0, pages)])
    return batch


def _short_conv(inputs: Inputs) -> Check:
    (x, rows), (weight, taps) = inputs.normal(TOKENS, 1000), inputs.normal(1000, 4)
    state, batch = mutable(inputs.device, F32, 1, 3000), _prompt(inputs)
    windows = sliding_window_view(np.pad(rows, ((3, 0), (0, 0))), 4, axis=0)
    call = partial(short_conv, x, weight, state, batch, gated=False)
    return against(call, lambda: silu((windows * taps).sum(-1)))


def _delta_rule(inputs: Inputs) -> Check:
    """One head, which forgets slowly."""
    size = 40 if inputs.device.profile.cpu else 128
    (qkv, heads), (gates, gate_rows) = inputs.normal(TOKENS, 3 * size), inputs.normal(TOKENS, size + 2)
    (rates, (rate, bias)), (norm, weight) = inputs.normal(2, mean=-0.1, spread=0.01), inputs.normal(size)
    operands = qkv, gates, rates, norm, mutable(inputs.device, F32, 1, size * size), _prompt(inputs)

    def expected() -> Any:
        memory, results = np.zeros((size, size)), []
        for (q, k, v), (*z, beta, alpha) in zip(heads.reshape(TOKENS, 3, size), gate_rows):
            q, k = q / np.linalg.norm(q), k / np.linalg.norm(k)
            memory *= np.exp(rate * np.logaddexp(0, alpha + bias))
            memory += np.outer(k, (v - k @ memory) / (1 + np.exp(-beta)))
            results.append(normed(q @ memory / size**0.5, weight) * silu(np.array(z)))
        return np.array(results)

    return against(partial(gated_delta_rule, *operands, key_heads=1, eps=1e-5), expected)


def scan_check(inputs: Inputs, size: int = 0, state: int = 0) -> Check:
    """Four heads in two groups, which forget slowly, and their norm. The last token comes alone."""
    heads, groups, device = 4, 2, inputs.device
    size, state = (size, state) if size else (40, 24) if device.profile.cpu else (64, 128)
    (mixed, rows), (projected, gates) = (
        inputs.normal(TOKENS + 1, heads * size + more) for more in (2 * groups * state, heads)
    )
    (rates, values), (norm, weight) = (
        inputs.normal(3 * heads, mean=-0.1, spread=0.02),
        inputs.normal(groups, 2 * size),
    )
    slots = mutable(device, F32, 2, heads * size * state)

    def step(span: Span) -> Tensor:
        batch, part = (
            Batch(device, TOKENS, 1, 2, recurrent=True),
            slice(span.start, span.start + len(span.ids)),
        )
        batch.describe([span])
        y = selective_scan(mixed[part], projected[part], rates, slots, batch, head_size=size, groups=groups)
        return grouped_norm(y, norm, eps=1e-5)

    def call() -> Tensor:
        first = step(Span([0] * TOKENS, 0, [0], stores={TOKENS - 1: 1}))
        return concat([first, step(Span([0], TOKENS, [0], source=1))])

    def expected() -> Any:
        (rate, skip, bias), memory, results = values.reshape(3, heads, 1), np.zeros((heads, size, state)), []
        for row, gate in zip(rows, gates):
            x, (b, c) = (
                row[: heads * size].reshape(heads, size),
                row[heads * size :].reshape(2, groups, 1, state).repeat(2, 1),
            )
            dt = np.logaddexp(0, gate[-heads:, None] + bias)
            memory = memory * np.exp(rate * dt)[..., None] + (dt * x)[..., None] * b
            y = ((memory * c).sum(-1) + skip * x).ravel() * silu(gate[:-heads])
            results.append(normed(y.reshape(groups, -1), weight).ravel())
        return np.array(results)

    return against(call, expected)


def _token_states(inputs: Inputs) -> Check:
    """Those that `draft="mtp"` keeps."""
    states, rows = inputs.normal(TOKENS, 1000)
    pages, batch = mutable(inputs.device, I32, 2, PAGE * 500), _prompt(inputs)

    def call() -> Tensor:
        store_states(pages, batch, states)
        return states_before(pages, batch)

    return against(call, lambda: rows[:-1].astype(np.float16).astype(np.float64), np.s_[1:])


def _add_normed(inputs: Inputs) -> Check:
    (x, rows), (norm, weight), (residual, r) = (inputs.normal(*s) for s in ((5, 2560), (2560,), (5, 2560)))
    return against(partial(add_normed, x, norm, residual, eps=1e-5), lambda: r + normed(rows, weight))


_PLAIN: dict[str, Callable[[Inputs], Check]] = {
    "add_normed": _add_normed,
    "expert_cache": _expert_cache,
    "router": _router,
    "short_conv": _short_conv,
    "delta_rule": _delta_rule,
    "mamba": scan_check,
    "sampling": _sampling,
    "token_states": _token_states,
}
_LOOSER = {"delta_rule": 10, "mamba": 10, "token_states": 100}  # a GPU may round to f16 either way
LAYERS = ("mixture", "lora", *_PLAIN)


def layer_cases() -> Iterator[Case]:
    """An MLP has the errors of three matmuls, and a recurrence those of every token before."""
    for precision, bound in BOUNDS.items():
        for size, tokens in ("1 row", 1), ("few", 7), ("many", 150):
            prepare = partial(_mixture, tokens, precision)
            yield Case("mixture", f"{size} {precision}", f"{tokens} tokens, {precision}", 3 * bound, prepare)
    yield from low_rank_cases()
    for row, prepare_plain in _PLAIN.items():
        yield Case(row, "other", row, BOUNDS["exact"] * _LOOSER.get(row, 1), prepare_plain)
