"""Quantizes a weight matrix, multiplies by it on the GPU, and checks the product against NumPy."""

import sys

import numpy as np

import cera_wgpu as cw

rng = np.random.default_rng(0)
weights = rng.standard_normal((512, 1024), np.float32)
x = rng.standard_normal((4, 1024), np.float32)

w = cw.quantize(weights, "q4_k")
print(f"{w} takes {w.nbytes:,} bytes in place of {weights.nbytes:,}")

# Quantizing changes the weights, so the reference uses what they have become.
expected = x.astype(np.float64) @ w.numpy().T

for precision, bound in ("exact", 1e-5), ("fast", 1e-2):
    y = cw.linear(x, w, precision=precision).numpy()
    error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
    print(f"{precision}: relative error {error:.1e}")
    if not error <= bound:
        sys.exit(f"wrong result: the error should be at most {bound}")
