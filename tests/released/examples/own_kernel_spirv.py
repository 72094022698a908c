"""A kernel of one's own as a SPIR-V binary, compiled from the GLSL beside this file: a * x + y."""

from pathlib import Path

import numpy as np

import cera_wgpu as cw

axpy = cw.Kernel(Path(__file__).with_suffix(".spv").read_bytes())

x, y = np.random.default_rng(0).standard_normal((2, 1000), np.float32)
launch = {"shape": x.shape, "grid": -(-x.size // 64), "parameters": {"count": x.size, "a": 2.0}}
result = axpy(x, y, **launch).numpy()
np.testing.assert_array_equal(result, 2 * x + y)
print(cw.explain(axpy, x, y, **launch))
print("first results", result[:3])
