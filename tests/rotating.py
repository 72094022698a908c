"""What templates/matmul/rotate.wgsl does to an operand, in NumPy."""

import numpy as np
from scipy.linalg import hadamard

SIGNS = np.kron(*([1 if c == "+" else -1 for c in each] for each in ("+++-++-+", "+++-+++-+++----+" * 2)))


def rotated_and_rounded(a):
    """The product of two such operands stands for that of the plain ones. Rows are padded to 256s."""
    a = np.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, -a.shape[-1] % 256)])
    rotation = (SIGNS[:, None] * hadamard(256) / 16).astype(a.dtype)
    turned = (a.reshape(-1, 256) @ rotation).reshape(a.shape)
    scales = np.maximum(np.abs(turned).max(axis=-1, keepdims=True) / 127, 1e-30)
    return np.round(turned / scales) * scales
