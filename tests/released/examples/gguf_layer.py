"""Multiplies part of a real layer from a GGUF file by its real input, in each format and precision."""

import sys
import time
from pathlib import Path

import numpy as np

import cera_wgpu as cw

BOUNDS = {"exact": 1e-5, "fast": 3e-2}  # what is promised for activations with outliers


def seconds_a_product(x: cw.Tensor, w: cw.Tensor, precision: str) -> float:
    """The best of a few rounds. Operations do not wait for the GPU, so a round ends by waiting."""
    rounds = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(20):
            cw.linear(x, w, precision=precision)
        w.device.synchronize()
        rounds.append((time.perf_counter() - start) / 20)
    return min(rounds)


device = cw.default_device()
layer = cw.load_gguf(Path(__file__).parent / "data/smollm2_layer.gguf")
x = layer["input"]
(m, k), n = x.shape, layer["weight.f16"].shape[0]
print(f"Adapter: {device.adapter.name} ({device.adapter.kind}, {device.adapter.backend})")
print(f"Layer:   {layer.metadata['general.name']}; ({m}, {k}) @ ({n}, {k}).T\n")

print("format    bytes  precision    error  us a product  GFLOP/s")
for dtype in "f16", "q8_0", "q6_k", "q4_0":
    w = layer[f"weight.{dtype}"]
    expected = x.numpy().astype(np.float64) @ w.numpy().T
    for precision, bound in BOUNDS.items():
        y = cw.linear(x, w, precision=precision).numpy()
        error = np.max(np.linalg.norm(y - expected, axis=1) / np.linalg.norm(expected, axis=1))
        if not error <= bound:
            sys.exit(f"wrong result: {dtype}, {precision} has error {error:.1e}, over {bound}")
        seconds = seconds_a_product(x, w, precision)
        speed = f"{seconds * 1e6:13.0f} {2 * m * n * k / seconds / 1e9:8.1f}"
        print(f"{dtype:6} {w.nbytes:8}  {precision:9} {error:8.1e} {speed}")

print("\nThe error is the worst row's, relative to float64 with the same weights.")
print("This layer is too small to keep a GPU busy; `cera-wgpu bench` times full-sized ones.")
