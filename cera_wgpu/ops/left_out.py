"""Why a name of the array API standard, or of NumPy, is not here."""

from cera_wgpu.errors import LeftOutError

_REASONS = {
    "complex64 complex128 conj imag real fft": "there are no complex numbers",
    "sort argsort searchsorted isin": "there is no sorting; nn.topk finds the largest values",
    "nonzero unique unique_all unique_counts unique_inverse unique_values": (
        "the shape of its result would depend on the data; use where, or NumPy on tensor.numpy()"
    ),
    "float64 int8 int16 int64 uint8 uint16 uint32 uint64": "the dtypes are f32, f16, bf16, i32 and bool",
    "linalg tensordot vecdot": "matmul is the only linear algebra",
}
_STANDARD_NAMES = {
    "absolute": "abs",
    "concatenate": "concat",
    "cumprod": "cumulative_prod",
    "cumsum": "cumulative_sum",
    "dot": "matmul",
    "mod": "remainder",
    "power": "pow",
    "transpose": "permute_dims",
} | {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}


def missing(name: str) -> AttributeError:
    """Returns the error for a name that the package does not have."""
    for names, reason in _REASONS.items():
        if name in names.split():
            return LeftOutError(f"{name} is left out of cera_wgpu: {reason}")
    advice = f"; the array API standard calls it {_STANDARD_NAMES[name]}" if name in _STANDARD_NAMES else ""
    return AttributeError(f"module 'cera_wgpu' has no attribute {name!r}{advice}")
