"""Quantized matrix kernels for any GPU."""

import math as _math
import typing as _typing
from importlib import import_module as _import_module
from importlib import metadata

from cera_wgpu import nn
from cera_wgpu.errors import DeviceError, Error, FormatError, LimitError, ShapeError
from cera_wgpu.io.gguf import load_gguf
from cera_wgpu.io.gguf_writer import save_gguf
from cera_wgpu.io.safetensors_tensors import load_safetensors
from cera_wgpu.ops.compile import compile
from cera_wgpu.ops.conv1d import conv1d
from cera_wgpu.ops.conv2d import conv2d
from cera_wgpu.ops.copies import concat
from cera_wgpu.ops.creation import (
    arange,
    asarray,
    astype,
    empty,
    empty_like,
    eye,
    from_dlpack,
    full,
    full_like,
    linspace,
    meshgrid,
    ones,
    ones_like,
    tril,
    triu,
    zeros,
    zeros_like,
)
from cera_wgpu.ops.dtypes import can_cast, finfo, iinfo, isdtype, result_type
from cera_wgpu.ops.elementwise import abs, exp, log, maximum, minimum, sqrt, tanh, where
from cera_wgpu.ops.expert_linear import expert_linear
from cera_wgpu.ops.explain import explain
from cera_wgpu.ops.kernel import Kernel
from cera_wgpu.ops.left_out import missing as _missing
from cera_wgpu.ops.linear import linear
from cera_wgpu.ops.manipulation import (
    broadcast_arrays,
    broadcast_shapes,
    broadcast_to,
    expand_dims,
    flip,
    matrix_transpose,
    moveaxis,
    permute_dims,
    repeat,
    reshape,
    roll,
    split,
    squeeze,
    stack,
    tile,
    unstack,
)
from cera_wgpu.ops.mathematics import (
    acos,
    acosh,
    add,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clip,
    copysign,
    cos,
    cosh,
    divide,
    equal,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    hypot,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log1p,
    log2,
    log10,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    multiply,
    negative,
    nextafter,
    not_equal,
    positive,
    pow,
    reciprocal,
    remainder,
    round,
    sign,
    signbit,
    sin,
    sinh,
    square,
    subtract,
    tan,
    trunc,
)
from cera_wgpu.ops.matmul import matmul
from cera_wgpu.ops.pad import pad
from cera_wgpu.ops.profile import profile
from cera_wgpu.ops.reductions import max, mean, min, sum
from cera_wgpu.ops.statistics import (
    all,
    any,
    argmax,
    argmin,
    count_nonzero,
    cumulative_prod,
    cumulative_sum,
    diff,
    prod,
    std,
    var,
)
from cera_wgpu.ops.swiglu import swiglu
from cera_wgpu.ops.take import take, take_along_axis
from cera_wgpu.runtime.adapters import adapters
from cera_wgpu.runtime.device import Device, default_device
from cera_wgpu.tensor import API_VERSIONS as _API_VERSIONS
from cera_wgpu.tensor import Tensor, array, from_blocks, quantize
from cera_wgpu.tuning.search import tune

__version__ = metadata.version("cera-wgpu")
__array_api_version__ = _API_VERSIONS[-1]

# The array API standard's dtypes and constants. They are not in __all__, where `bool` would hide Python's.
float32, float16, bfloat16, int32, bool = "f32", "f16", "bf16", "i32", "bool"
e, pi, inf, nan, newaxis = _math.e, _math.pi, _math.inf, _math.nan, None

if _typing.TYPE_CHECKING:  # with __getattr__, it would accept any name
    from cera_wgpu import llm
else:

    def __getattr__(name: str) -> object:
        if name == "llm":  # imported at first use, since the kernel library has no need of it
            return _import_module("cera_wgpu.llm")
        raise _missing(name)


# fmt: off
__all__ = [
    "Device",
    "DeviceError",
    "Error",
    "FormatError",
    "Kernel",
    "LimitError",
    "ShapeError",
    "Tensor",
    "abs",
    "acos",
    "acosh",
    "adapters",
    "add",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "array",
    "asarray",
    "asin",
    "asinh",
    "astype",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "can_cast",
    "ceil",
    "clip",
    "compile",
    "concat",
    "conv1d",
    "conv2d",
    "copysign",
    "cos",
    "cosh",
    "count_nonzero",
    "cumulative_prod",
    "cumulative_sum",
    "default_device",
    "diff",
    "divide",
    "empty",
    "empty_like",
    "equal",
    "exp",
    "expand_dims",
    "expert_linear",
    "explain",
    "expm1",
    "eye",
    "finfo",
    "flip",
    "floor",
    "floor_divide",
    "from_blocks",
    "from_dlpack",
    "full",
    "full_like",
    "greater",
    "greater_equal",
    "hypot",
    "iinfo",
    "isdtype",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "linear",
    "linspace",
    "llm",
    "load_gguf",
    "load_safetensors",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "matmul",
    "matrix_transpose",
    "max",
    "maximum",
    "mean",
    "meshgrid",
    "min",
    "minimum",
    "moveaxis",
    "multiply",
    "negative",
    "nextafter",
    "nn",
    "not_equal",
    "ones",
    "ones_like",
    "pad",
    "permute_dims",
    "positive",
    "pow",
    "prod",
    "profile",
    "quantize",
    "reciprocal",
    "remainder",
    "repeat",
    "reshape",
    "result_type",
    "roll",
    "round",
    "save_gguf",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "subtract",
    "sum",
    "swiglu",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tile",
    "tril",
    "triu",
    "trunc",
    "tune",
    "unstack",
    "var",
    "where",
    "zeros",
    "zeros_like",
]
# fmt: on
