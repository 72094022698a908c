"""Attention scores for a batch of sequences and heads, by NumPy's broadcasting rules."""

import sys

import numpy as np

import cera_wgpu as cw

rng = np.random.default_rng(0)
queries = rng.standard_normal((2, 8, 50, 64), np.float32)  # batch, heads, positions, head size
keys = rng.standard_normal((2, 1, 70, 64), np.float32).astype(np.float16)  # shared by all heads

# Neither the transpose nor the broadcast copies anything.
scores = cw.array(queries) @ cw.array(keys).mT

expected = queries.astype(np.float64) @ keys.mT
error = np.linalg.norm(scores.numpy() - expected) / np.linalg.norm(expected)
print(f"{queries.shape} @ {keys.mT.shape} = {scores.shape}, relative error {error:.1e}")
if not error <= 1e-5:
    sys.exit("wrong result: the error should be at most 1e-5")
