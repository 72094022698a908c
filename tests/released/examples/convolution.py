"""A strided 3×3 convolution with its bias and ReLU fused, checked against NumPy."""

import sys

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import cera_wgpu as cw

rng = np.random.default_rng(0)
images = rng.standard_normal((2, 16, 32, 32), np.float32)  # batch, channels, height, width
weight = rng.standard_normal((32, 16, 3, 3), np.float32)  # output channels, input channels, height, width
bias = rng.standard_normal(32, np.float32)

y = cw.conv2d(images, weight, bias, stride=2, padding=1, activation="relu").numpy()

padded = np.pad(images.astype(np.float64), ((0, 0), (0, 0), (1, 1), (1, 1)))
patches = sliding_window_view(padded, (3, 3), axis=(2, 3))[:, :, ::2, ::2]
expected = np.maximum(np.einsum("nchwij,ocij->nohw", patches, weight) + bias[:, None, None], 0)
error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
print(f"{images.shape} to {y.shape}, relative error {error:.1e}")
if not error <= 1e-5:
    sys.exit("wrong result: the error should be at most 1e-5")
