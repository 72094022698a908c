"""Latent attention, Mamba-2's scan, and a router with groups."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy.special import expit
from support import normal

import cera_wgpu as cw
from cera_wgpu.model_ops.experts import route
from cera_wgpu.planning import latent
from cera_wgpu.selftest.latent import latent_check
from cera_wgpu.selftest.layers import scan_check
from cera_wgpu.selftest.survey import Inputs
from cera_wgpu.tuning.reference import BOUNDS

BOUND = {"f32": 3 * BOUNDS["exact"], "f16": 3 * BOUNDS["fast"], "q8_0": 3 * BOUNDS["fast"]}


def error(prepare, device):
    check = prepare(Inputs(device, "test"))
    return check.error(check.call().numpy())


@pytest.fixture
def as_on_a_gpu(device, monkeypatch, request):
    if device.profile.cpu and not request.config.getoption("--every-kernel"):
        pytest.skip("a GPU's tiles compile slowly on a CPU, which runs them with --every-kernel")
    for name in "_preferred", "_splits":
        function = getattr(latent, name)
        monkeypatch.setattr(
            latent,
            name,
            lambda *given, f=function: f(
                *given[:-1], replace(given[-1], cpu=False, cores=32, registers=None)
            ),
        )
    device.executor.programs.clear()
    yield
    device.executor.programs.clear()


def test_latents_in_q8_0_with_keys_that_are_split(device, monkeypatch):
    monkeypatch.setattr(latent, "CPU_TILES", 16)
    assert error(partial(latent_check, 0, 48, "q8_0"), device) < BOUND["q8_0"]


@pytest.mark.parametrize("dtype", BOUND)
@pytest.mark.parametrize(("cached", "tokens"), [(192, 1), (576, 1), (16, 48)])
@pytest.mark.parametrize("rank", [96, 512])
def test_latent_attention_as_on_a_gpu(device, as_on_a_gpu, rank, cached, tokens, dtype):
    assert error(partial(latent_check, cached, tokens, dtype, rank=rank), device) < BOUND[dtype]


def test_a_late_score_far_above_the_first_ones(device, as_on_a_gpu):
    """The matrix kernel then scales what it has summed. Such scores magnify the rounding of the keys."""
    assert error(partial(latent_check, 16, 48, "f16", scale=3.0), device) < BOUND["f16"]


def test_more_queries_than_one_binding_holds(open_device):
    small = open_device(max_storage_buffer_binding_size=1 << 18)
    assert error(partial(latent_check, 0, 48, "f32", rank=64), small) < BOUND["f32"]


def test_the_scan_at_a_model_s_size(device, as_on_a_gpu):
    assert error(partial(scan_check, size=64, state=128), device) < 10 * BOUNDS["exact"]


def test_a_choice_among_groups_with_negative_scores():
    logits, bias = normal(9, 24).astype(np.float32), (normal(24) - 1).astype(np.float32)
    options = {"scoring": "sigmoid", "normalize": True, "scale": 2.5, "groups": (6, 2)}
    ids, shares = route(cw.array(logits), 5, selection_bias=cw.array(bias), **options)
    biased = expit(logits) + bias
    sums = np.sort(biased.reshape(9, 6, 4))[..., -2:].sum(-1)
    kept = np.repeat(sums >= np.sort(sums)[:, -2:-1], 4, axis=1)
    expected = np.argsort(-np.where(kept, biased, -np.inf))[:, :5]
    assert ids.numpy().tolist() == expected.tolist() != np.argsort(-biased)[:, :5].tolist()
    scores = np.take_along_axis(expit(logits), expected, 1)
    np.testing.assert_allclose(shares.numpy(), 2.5 * scores / scores.sum(1, keepdims=True), rtol=1e-5)
