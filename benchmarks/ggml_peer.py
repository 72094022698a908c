"""ggml's Vulkan back end, through ctypes. LLAMA_CPP_PREFIX is where llama.cpp is installed."""

import ctypes
import os
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from workers import Job

from cera_wgpu.formats.table import F32, lookup
from cera_wgpu.tuning.chain import Chain

BOUND = 5e-2  # its matrix units sum in f16
UNKNOWN = ("q2_0",)  # newer than the pinned release


class Parameters(ctypes.Structure):
    _fields_ = ("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)


# It is in lib/ once installed, and in bin/ of a build folder. Lookups reach libggml-base, which it links.
ggml = ctypes.CDLL(str(min(Path(os.environ["LLAMA_CPP_PREFIX"]).glob("*/libggml-vulkan.so*"))))
for _name, (_result, *_arguments) in {
    "ggml_version": (c_char_p,),
    "ggml_backend_vk_init": (c_void_p, c_size_t),
    "ggml_init": (c_void_p, Parameters),
    "ggml_free": (None, c_void_p),
    "ggml_new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "ggml_mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "ggml_new_graph": (c_void_p, c_void_p),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_backend_supports_op": (c_bool, c_void_p, c_void_p),
    "ggml_backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_backend_graph_compute": (c_int, c_void_p, c_void_p),
}.items():
    getattr(ggml, _name).restype, getattr(ggml, _name).argtypes = _result, _arguments


@cache
def _backend() -> Any:
    return ggml.ggml_backend_vk_init(0)


def version() -> str:
    return f"ggml {ggml.ggml_version().decode()}"


def _write(tensor: int, values: NDArray[Any]) -> None:
    ggml.ggml_backend_tensor_set(tensor, values.ctypes.data, 0, values.nbytes)


def _read(tensor: int, *shape: int) -> NDArray[np.float32]:
    values = np.empty(shape, np.float32)
    ggml.ggml_backend_tensor_get(tensor, values.ctypes.data, 0, values.nbytes)
    return values


def products(chain: Chain) -> Job | None:
    if chain.dtype in UNKNOWN:
        return None
    backend, context = _backend(), ggml.ggml_init(Parameters(8 << 20, None, True))
    kind, shapes = lookup(chain.dtype).ggml_id, [w.shape for w in chain.weights] * chain.copies
    weights = [ggml.ggml_new_tensor_2d(context, kind, k, n) for n, k in shapes]
    values = [ggml.ggml_new_tensor_2d(context, F32.ggml_id, chain.width, chain.m)]
    for w in islice(cycle(weights), chain.length):
        values.append(ggml.ggml_mul_mat(context, w, values[-1]))
    if not ggml.ggml_backend_supports_op(backend, values[-1]):
        ggml.ggml_free(context)
        return None
    graph, buffer = ggml.ggml_new_graph(context), ggml.ggml_backend_alloc_ctx_tensors(context, backend)
    ggml.ggml_build_forward_expand(graph, values[-1])
    _write(values[0], chain.x)
    for w, blocks in zip(weights, chain.blocks()):
        _write(w, blocks)

    def run() -> None:
        if status := ggml.ggml_backend_graph_compute(backend, graph):
            raise RuntimeError(f"ggml failed with status {status}")

    def error() -> float:
        last = [_read(v, chain.m, n) for v, n in zip(values[-3:], (chain.width, chain.hidden, chain.width))]
        ggml.ggml_backend_buffer_free(buffer)
        ggml.ggml_free(context)
        return chain.error(last)

    return Job(run, chain.length, error, BOUND)
