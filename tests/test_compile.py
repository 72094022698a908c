"""compile and profile."""

import numpy as np
import pytest
from support import assert_product, normal, weights

import cera_wgpu as cw
from cera_wgpu.ops.compile import SIGNATURES


def test_fn_runs_once_for_each_signature_and_results_stay_valid():
    w, values = weights("q4_0", 64, 64)
    calls = []

    @cw.compile
    def layer(x, *, factor):
        calls.append(x.shape)
        return cw.linear(x, w) * factor

    cases = [(normal(m, 64, seed=seed), factor) for m in (1, 3) for factor in (1, 2) for seed in range(3)]
    results = [layer(x, factor=factor) for x, factor in cases]
    assert len(calls) == 4
    for y, (x, factor) in zip(results, cases):
        assert_product(y, x * factor, values)


def test_the_signature_that_was_used_longest_ago_is_forgotten():
    calls = []

    @cw.compile
    def scaled(x, factor):
        calls.append(factor)
        return x * factor

    for factor in *range(SIGNATURES), 0, SIGNATURES, 0, 1:
        assert scaled(np.ones(1), factor).numpy() == factor
    assert calls == [*range(SIGNATURES + 1), 1]


def test_a_replay_makes_no_buffer_and_no_bind_group(monkeypatch):
    device = cw.Device()
    w, _ = weights("q8_0", 64, 64, device=device)
    chain = cw.compile(lambda x: cw.linear(cw.linear(x, w), w, residual=x))
    inputs = [cw.array(normal(2, 64, seed=seed), device=device) for seed in range(5)]
    expected = [cw.linear(cw.linear(x, w), w, residual=x).numpy() for x in inputs]
    chain(inputs[0]).numpy()
    for name in "create_buffer", "create_bind_group":
        monkeypatch.setattr(device.stream.device, name, None)
    for x, y in zip(inputs, expected):
        np.testing.assert_array_equal(chain(x), y)


def test_nested_arguments_and_results():
    constant = cw.array([5.0])
    inner = cw.compile(lambda a, b: a + b)
    outer = cw.compile(
        lambda pair, named: {"sum": [inner(*pair) * named["c"]], "same": (pair[0], constant, 7)}
    )
    for value in 1.0, 2.0:
        result = outer((np.array([value]), cw.array([10.0])), {"c": np.array([2])})
        np.testing.assert_array_equal(result["sum"][0], [2 * (value + 10)])
        assert (result["same"][0].numpy(), result["same"][1:]) == ([value], (constant, 7))


def test_host_integers_serve_as_floats_and_as_indices():
    table = np.arange(16).reshape(4, 4)
    both = cw.compile(lambda ids: (cw.take(table, ids), cw.matmul(ids, table)))
    rows, product = both(np.array([3, 0, 1, 2]))
    np.testing.assert_array_equal(rows, table[[3, 0, 1, 2]])
    np.testing.assert_array_equal(product, [3, 0, 1, 2] @ table)


def test_constants_outlive_their_names():
    held = [cw.array(np.full(8, 3.0))]
    scale = cw.compile(lambda x: x * held[0] + np.ones(8))
    scale(np.ones(8))
    held[0] = None
    others = [cw.array(np.zeros(8)) for _ in range(8)]
    np.testing.assert_array_equal(scale(np.full(8, 2.0)), others[0] + 7)


def test_arrays_follow_the_device_of_the_constants(open_device):
    w, values = weights("q4_0", 64, 64, device=open_device("naga"))
    assert_product(cw.compile(lambda x: cw.linear(x, w))(normal(2, 64)), normal(2, 64), values)


def test_a_read_back_inside_is_refused_and_the_device_goes_on():
    with pytest.raises(cw.DeviceError, match="read back inside a compiled function"):
        cw.compile(lambda x: (x + 1).numpy())(np.ones(2))
    np.testing.assert_array_equal(cw.array([1.0]) + 1, [2])


def test_a_tensor_that_escapes_is_refused():
    escaped = []
    identity = cw.compile(lambda x: x)
    cw.compile(lambda x: escaped.append(x + 1))(np.ones(2))
    for use in escaped[0].numpy, lambda: escaped[0] + 1, lambda: identity(escaped[0]):
        with pytest.raises(cw.DeviceError, match="made inside a compiled function"):
            use()


def test_an_unhashable_argument_is_named():
    with pytest.raises(cw.FormatError, match="hashable"):
        cw.compile(lambda x, names: x)(np.ones(2), {"a"})


def test_profile_counts_eager_and_replayed_launches():
    w, _ = weights("q4_0", 512, 512)
    x = cw.array(normal(1, 512))
    twice = cw.compile(lambda x: cw.linear(cw.linear(x, w), w))
    with cw.profile() as profile:
        twice(x)
        cw.linear(x, w) + 1
    calls = {row.kernel.split()[0].strip(","): row.calls for row in profile.rows}
    assert calls == {"gemv": 3, "add": 1}
    assert all(0 <= row.seconds < 60 for row in profile.rows)
    assert sum(row.seconds for row in profile.rows) > 0
    assert "gemv q4_0" in str(profile)
