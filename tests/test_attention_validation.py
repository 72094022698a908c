"""Tint accepts the attention and sampling kernels of other GPUs, Macs' f32 fragments among them."""

from dataclasses import replace
from itertools import product

import pytest
from absent import GPUS
from test_validation import validate

from cera_wgpu.formats.table import F16, I32
from cera_wgpu.kernels import sampling
from cera_wgpu.kernels.attention import AttentionForm, MatrixAttention
from cera_wgpu.kernels.cache import Heads, Preparation
from cera_wgpu.planning.attention_defaults import AttentionProblem, choices

FORMS = [
    AttentionForm(Heads(128, "f16"), "paged"),
    AttentionForm(Heads(64, "q8_0"), "paged", sinks=True),
    AttentionForm(Heads(80, "f16"), "dense", "explicit", I32, shifted=True),
    AttentionForm(Heads(18, "f16"), "dense", "explicit", F16, aligned=False),
    AttentionForm(Heads(256, "f16"), "paged"),
    AttentionForm(Heads(128, "f16"), "paged", ahead=True),
    AttentionForm(Heads(512, "f32"), "paged"),
]


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_attention(gpu):
    for form, (tokens, depth) in product(FORMS, [(1, 512), (1, 8192), (64, 512), (512, 8192)]):
        problem = AttentionProblem(form, tokens, int(tokens == 512), 32, 8, depth, True)
        if tokens < 512 and form.layout != "dense":
            problem = replace(problem, preparation=Preparation(True, "halves", 64))
        unfitted = next(choices(problem, replace(gpu, registers=None)))
        if gpu.matrix and tokens == 512 and form.heads.size <= (256 if gpu.matrix.dtype == "f16" else 128):
            assert isinstance(unfitted.kernel, MatrixAttention)
        choice = next(choices(problem, gpu))
        validate(replace(choice.kernel, split=choice.splits > 1), gpu)
        if form is FORMS[0]:  # which the tuner can still reach
            validate(unfitted.kernel, gpu)


def test_sampling():
    for kind in sampling.Adjust, sampling.Scan, sampling.Histogram, sampling.Draw:
        validate(kind(unroll=5), GPUS["no features"])
    validate(sampling.Pick(unroll=1, logprobs=True), GPUS["no features"])
