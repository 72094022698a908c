"""A kernel of one's own that reads any weight format: the Euclidean norm of each row."""

from pathlib import Path

import numpy as np

import cera_wgpu as cw

THREADS = 64
row_norms = cw.Kernel(
    Path(__file__).with_suffix(".wgsl").read_text("utf-8"),
    constants={"threads": THREADS},
    checked=cw.default_device().route != "dawn",  # that route has no checks to keep
)

weights = np.random.default_rng(0).standard_normal((1000, 512))
for dtype in ("f16", "q8_0", "q4_0"):
    w = cw.quantize(weights, dtype)
    rows = w.shape[0]
    norms = row_norms(w, shape=rows, grid=-(-rows // THREADS)).numpy()
    expected = np.linalg.norm(w.numpy().astype(np.float64), axis=1)
    np.testing.assert_allclose(norms, expected, rtol=1e-5)
    print(f"{dtype:5} first norms {norms[:3]}, largest error {np.abs(norms / expected - 1).max():.1e}")
