"""The operations of a transformer, other than its products."""

from cera_wgpu.nn.attention import attention
from cera_wgpu.nn.cache import KVCache
from cera_wgpu.nn.norm import normed_linear, normed_swiglu, rms_norm
from cera_wgpu.nn.rope import Rope
from cera_wgpu.nn.rows import argmax, softmax

__all__ = ["KVCache", "Rope", "argmax", "attention", "normed_linear", "normed_swiglu", "rms_norm", "softmax"]
