"""The layers of neural networks, other than their matmuls and convolutions."""

from cera_wgpu.nn.activations import gelu, relu, sigmoid, silu
from cera_wgpu.nn.attention import attention
from cera_wgpu.nn.cache import KVCache
from cera_wgpu.nn.norm import normed_linear, normed_swiglu, rms_norm
from cera_wgpu.nn.pooling import avg_pool2d, max_pool2d
from cera_wgpu.nn.resizing import interpolate
from cera_wgpu.nn.rope import Rope
from cera_wgpu.nn.rows import argmax, group_norm, layer_norm, log_softmax, softmax, topk
from cera_wgpu.nn.sdpa import scaled_dot_product_attention

__all__ = [
    "KVCache",
    "Rope",
    "argmax",
    "attention",
    "avg_pool2d",
    "gelu",
    "group_norm",
    "interpolate",
    "layer_norm",
    "log_softmax",
    "max_pool2d",
    "normed_linear",
    "normed_swiglu",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "topk",
]
