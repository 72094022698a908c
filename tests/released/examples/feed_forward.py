"""A Llama-style feed-forward block with quantized weights, as two fused operations."""

import sys

import numpy as np

import cera_wgpu as cw

WIDTH, HIDDEN = 256, 768
rng = np.random.default_rng(0)
gate = cw.quantize(rng.normal(0, WIDTH**-0.5, (HIDDEN, WIDTH)), "q4_k")
up = cw.quantize(rng.normal(0, WIDTH**-0.5, (HIDDEN, WIDTH)), "q4_k")
down = cw.quantize(rng.normal(0, HIDDEN**-0.5, (WIDTH, HIDDEN)), "q6_k")


def feed_forward(x: cw.Tensor) -> cw.Tensor:
    return cw.linear(cw.swiglu(x, gate, up), down, residual=x)


x = cw.array(rng.standard_normal((4, WIDTH)))
print(cw.explain(feed_forward, x))
y = feed_forward(x).numpy()

x64 = x.numpy().astype(np.float64)
gates = x64 @ gate.numpy().T
expected = x64 + (gates / (1 + np.exp(-gates)) * (x64 @ up.numpy().T)) @ down.numpy().T
error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
print(f"relative error {error:.1e}")
if not error <= 3e-5:
    sys.exit("wrong result: the error should be at most 3e-5")
