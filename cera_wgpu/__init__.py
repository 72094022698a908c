"""Quantized matrix kernels for any GPU."""

from importlib import metadata

from cera_wgpu import llm, nn
from cera_wgpu.errors import DeviceError, Error, FormatError, LimitError, ShapeError
from cera_wgpu.io.gguf import load_gguf
from cera_wgpu.io.gguf_writer import save_gguf
from cera_wgpu.io.safetensors_tensors import load_safetensors
from cera_wgpu.ops.compile import compile
from cera_wgpu.ops.conv2d import conv2d
from cera_wgpu.ops.copies import concat
from cera_wgpu.ops.elementwise import abs, exp, log, maximum, minimum, sqrt, tanh, where
from cera_wgpu.ops.expert_linear import expert_linear
from cera_wgpu.ops.explain import explain
from cera_wgpu.ops.kernel import Kernel
from cera_wgpu.ops.linear import linear
from cera_wgpu.ops.matmul import matmul
from cera_wgpu.ops.profile import profile
from cera_wgpu.ops.reductions import max, mean, min, sum
from cera_wgpu.ops.swiglu import swiglu
from cera_wgpu.ops.take import take, take_along_axis
from cera_wgpu.runtime.adapters import adapters
from cera_wgpu.runtime.device import Device, default_device
from cera_wgpu.tensor import Tensor, array, from_blocks, quantize
from cera_wgpu.tuning.search import tune

__version__ = metadata.version("cera-wgpu")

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
    "adapters",
    "array",
    "compile",
    "concat",
    "conv2d",
    "default_device",
    "exp",
    "expert_linear",
    "explain",
    "from_blocks",
    "linear",
    "llm",
    "load_gguf",
    "load_safetensors",
    "log",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "nn",
    "profile",
    "quantize",
    "save_gguf",
    "sqrt",
    "sum",
    "swiglu",
    "take",
    "take_along_axis",
    "tanh",
    "tune",
    "where",
]
