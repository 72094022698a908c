"""Experts in host memory, and their cache on the device."""

import numpy as np
import pytest
from support import forced, normal, weights

import cera_wgpu as cw
from cera_wgpu.model_ops.expert_cache import ExpertCache
from cera_wgpu.model_ops.experts import expert_mlp
from cera_wgpu.tensor import streamed

E, F, K = 6, 32, 256


def on_host(tensor):
    if not tensor.device.binds_host_memory:
        pytest.skip("this route cannot bind host memory")
    data = np.frombuffer(tensor.to_blocks(), np.uint8)
    return streamed(lambda a, b: data[a:b], tensor.layout.format, tensor.shape, tensor.device, on_host=True)


def stacks(device, dtype):
    gate, up = (weights(dtype, E, F, K, seed=seed, device=device)[0] for seed in range(2))
    return gate, up, weights("q8_0", E, 64, F, device=device)[0], cw.array(normal(E, 64), device=device)


@pytest.mark.parametrize(
    ("variant", "dtype", "binding", "biased"),
    [
        ("gemv", "iq2_xxs", None, True),
        ("gemv", "iq2_xxs", None, False),
        ("matrix", "q8_0", None, True),
        ("gemv", "q8_0", 12000, True),
    ],
)
def test_results_are_those_of_resident_experts(open_device, variant, dtype, binding, biased):
    """The codebook of IQ2_XXS is a header, and the small binding cuts experts in two."""
    device = open_device(**{"max_storage_buffer_binding_size": binding} if binding else {})
    *resident, bias = stacks(device, dtype)
    bias = bias if biased else None  # and then the last matmul mixes the experts too
    before = device.memory_used
    hosted = [on_host(stack) for stack in resident]
    assert device.memory_used == before
    cache, rng = ExpertCache([*hosted, None, None, bias], slots=3), np.random.default_rng(0)
    with forced(variant) as precision:
        for step in range(12):
            ids = rng.choice(np.roll(range(E), step)[:4], (2, 2))
            operands = normal(2, K, seed=step), ids, abs(normal(2, 2))
            options = {"down_bias": bias, "precision": precision}
            got = expert_mlp(*operands, *hosted, **options, cache=cache)
            assert got.tolist() == expert_mlp(*operands, *resident, **options).tolist()
    used, found = cache.counts()
    assert 0 < found < used


def test_the_cache_keeps_what_is_used_most_and_outlasts_a_long_prompt(device):
    cache = ExpertCache([on_host(cw.array(normal(E, 4)))], slots=3)

    def cached(ids):
        return (cache.admit(cw.array(ids)).numpy() >= E).tolist()

    assert cached([[0, 1]]) == cached([[0, 2]]) == cached([[0, 2]]) == [[True, True]]
    assert cache.counts() == (6, 3)
    assert cached([[0, 3]]) == [[True, True]]  # in place of 1, which is used least
    assert cached([[4], [5]] * 30) == [[False]] * 60
    assert cached([[0, 2], [3, 0]]) == [[True, True]] * 2
    assert cache.counts() == (13, 7)
    assert cache.admit(cw.array([[E, -1]])).tolist() == [[-1, -1]]
    places = cache.admit(cw.array([[0, 2, 3]])).numpy()[0] - E
    assert cache.copies[0].numpy()[places].tolist() == normal(E, 4)[[0, 2, 3]].tolist()
