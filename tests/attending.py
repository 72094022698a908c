"""Attention in float64, and forcing its kernels."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from support import LARGE_GPU

import cera_wgpu as cw
from cera_wgpu.kernels.attention import Decode, MatrixAttention, TiledAttention
from cera_wgpu.planning import attention_choice
from cera_wgpu.planning.attention_defaults import AttentionChoice, choices

BOUNDS = {"exact": 1e-5, "fast": 5e-3}


def reference(q, k, v, keep=True, added=0.0, scale=None, sinks=None):
    """For (..., heads, tokens, size). What is not kept cannot reach the result, even if it is NaN."""
    k, v = (a.astype(np.float64).repeat(q.shape[-3] // a.shape[-3], axis=-3) for a in (k, v))
    scores = q.astype(np.float64) @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = np.where(keep, scores + added, -np.inf)
    largest = scores.max(axis=-1, keepdims=True, initial=-1e300)
    weights = np.exp(scores - largest)
    total = weights.sum(axis=-1, keepdims=True) + (
        0 if sinks is None else np.exp(sinks[:, None, None] - largest)
    )
    return weights / np.maximum(total, 1e-300) @ np.nan_to_num(v)


def _matrix(problem, device):
    if not (units := device.matrix):
        pytest.skip("needs matrix units")
    down = max(units.size // 2 // units.m, 1)
    return MatrixAttention(problem.form, False, 2, 1, down, 32, units, apart=not problem.chunks)


KERNELS = {
    "decode": lambda problem, device: Decode(problem.form, False, 2, 64, 2, problem.preparation),
    "tiled": lambda problem, device: TiledAttention(problem.form, False, rows=8, keys=32, unroll=2),
    "matrix": _matrix,
}
LEAN = {  # as GPUs with few registers get them
    "matrix, lean": lambda problem, device: replace(
        _matrix(problem, device), groups_m=3, groups_n=2, keys=64
    ),
    "lean decode": lambda problem, device: Decode(problem.form, False, 1, 64, 1, problem.preparation, False),
    "lean tiled": lambda problem, device: TiledAttention(problem.form, False, 8, 32, unroll=1, ahead=False),
}


@contextmanager
def _choosing(chooser):
    programs = cw.default_device().executor.programs
    programs.clear()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(attention_choice, "choices", chooser)
            yield
    finally:
        programs.clear()


@contextmanager
def attention_on(name, splits=1):
    """Runs attention on one kernel where that applies, and gives its precision."""
    used = []

    def chooser(problem, device):
        if problem.suits(kernel := (KERNELS | LEAN)[name](problem, device), device):
            used.append(kernel)
            yield AttentionChoice(kernel, splits)
        yield from (replace(choice, splits=splits) for choice in choices(problem, device))

    with _choosing(chooser):
        yield "fast" if name.startswith("matrix") else "exact"
    assert used


def attention_as_on_a_gpu(**sizes):
    return _choosing(lambda problem, device: choices(problem, replace(device, **LARGE_GPU | sizes)))
