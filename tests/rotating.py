"""What templates/matmul/rotate.wgsl does to an operand, in NumPy."""

import numpy as np
from scipy.linalg import hadamard

SIGNS = np.array([1 if sign == "+" else -1 for sign in "+++-+++-+++----++++-+++-+++----+"])


def rotated_and_rounded(a):
    """The product of two such operands stands for that of the plain ones."""
    rotation = (SIGNS[:, None] * hadamard(32) / 32**0.5).astype(a.dtype)
    turned = (a.reshape(-1, 32) @ rotation).reshape(a.shape)
    scales = np.maximum(np.abs(turned).max(axis=-1, keepdims=True) / 127, 1e-30)
    return np.round(turned / scales) * scales
