"""Tint and naga accept the kernels of recurrent layers at real sizes, within WebGPU's default limits."""

import pytest
from absent import GPUS
from test_validation import validate

from cera_wgpu.kernels.cache import Append, Heads, Preparation
from cera_wgpu.kernels.layers import AddNormed, DeltaRule, GatedNorm, ShortConv

KERNELS = [
    ShortConv(taps=3, gated=True),
    ShortConv(taps=4, gated=False),
    DeltaRule(key_size=128, value_size=128, parts=4, tokens=8),
    DeltaRule(key_size=256, value_size=100, parts=4, tokens=4),
    GatedNorm(size=100),
    AddNormed(size=2560, width=256),
    Append(Heads(512, "f16"), Preparation(True, "halves", 512, value_norm=True, given="q"), rows=2),
    Append(Heads(96, "q8_0"), Preparation(False, "halves", 72, offsets=True), rows=1),
    Append(Heads(256, "f16"), Preparation(True, "halves", 64, offsets=True, sections=(11, 11, 10)), rows=2),
]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.variant)
def test_layers(kernel):
    validate(kernel, GPUS["no features"])
