"""Activation functions, with PyTorch's values."""

from cera_wgpu.errors import FormatError
from cera_wgpu.ops.elementwise import apply
from cera_wgpu.tensor import Operand, Tensor


def relu(x: Operand) -> Tensor:
    """Returns max(x, 0). A NaN stays."""
    return apply("relu", x)


def sigmoid(x: Operand) -> Tensor:
    """Returns 1 / (1 + exp(-x))."""
    return apply("sigmoid", x)


def silu(x: Operand) -> Tensor:
    """Returns x * sigmoid(x)."""
    return apply("silu", x)


def gelu(x: Operand, approximate: str = "none") -> Tensor:
    """Returns x times the normal distribution's integral up to x. "tanh" gives the form that `linear` has."""
    if approximate not in ("none", "tanh"):
        raise FormatError(f"unknown approximation {approximate!r}; it is 'none' or 'tanh'")
    return apply("gelu" if approximate == "none" else "gelu_tanh", x)
