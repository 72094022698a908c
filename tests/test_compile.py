"""compile and profile."""

import random
from argparse import Namespace
from collections import ChainMap, UserDict, deque
from enum import Enum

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


def test_a_large_input_that_comes_again_needs_no_new_bind_group(device, monkeypatch):
    a = np.ones(1 << 19, np.float32)
    for _ in range(3):
        cw.sum(cw.array(a)).item()
    monkeypatch.setattr(device.stream, "bind_group", None)
    assert cw.sum(cw.array(a)).item() == a.size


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


class Layer:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def forward(self, x):
        return x * self.w


class Slotted:
    __slots__ = ("w",)


def test_an_object_that_changed_is_recorded_again():
    calls = []

    @cw.compile
    def step(x, layer):
        calls.append(1)
        return x * layer.parts[0].w * layer.factor + layer.bias

    part, x = Slotted(), np.ones(1)
    part.w = cw.array([2.0])
    layer = Layer(parts=[part], factor=1.0, bias=np.zeros(1))
    layer.parent = layer
    assert [float(step(x, layer)) for _ in range(3)] == [2, 2, 2]
    assert len(calls) == 1
    part.w = cw.array([3.0])
    assert float(step(x, layer)) == 3
    layer.factor = 2.0
    assert float(step(x, layer)) == 6
    layer.bias += 1
    assert float(step(x, layer)) == 7


@pytest.mark.parametrize("held", [UserDict({0: 1}), ChainMap({0: 1}), bytearray([1])], ids=type)
def test_a_change_in_any_container_is_noticed(held):
    step, layer = cw.compile(lambda x, layer: x * layer.args.held[0]), Layer(args=Namespace(held=held))
    for held[0] in 1, 2:
        assert float(step(np.ones(1), layer)) == held[0]


def test_a_change_in_a_class_or_in_a_function_argument_is_noticed():
    def factor():
        return Scaled.w * inner

    class Scaled(Layer):
        mode = Enum("Mode", "ON").ON

    forward, by_function = cw.compile(Scaled().forward), cw.compile(lambda x, f: x * f())
    for Scaled.w, inner in (1, 1), (2, 1), (2, 3):
        assert float(forward(np.ones(1))) == Scaled.w
        assert float(by_function(np.ones(1), factor)) == Scaled.w * inner


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_random_numbers_and_iterators_go_on(make):
    step = cw.compile(lambda x, layer: x * layer.rng.random())
    layer, same = Layer(rng=make(0), mode=Enum("Mode", "ON").ON), make(0)
    assert [float(step(np.ones(1), layer)) for _ in range(3)] == [np.float32(same.random()) for _ in range(3)]
    step, factors = cw.compile(lambda x, factors: x * next(factors)), (i for i in range(3))
    assert [float(step(np.ones(1), factors)) for _ in range(3)] == [0, 1, 2]


def test_a_returned_array_is_the_callers_own():
    step = cw.compile(lambda x: (x * 2, np.zeros(1)))
    step(np.ones(1))[1][0] = 5
    assert step(np.ones(1))[1] == 0


def test_a_method_follows_its_object():
    layer = Layer()
    forward = cw.compile(layer.forward)
    for value in 2.0, 3.0:
        layer.w = cw.array([value])
        assert float(forward(np.ones(1))) == value


def test_a_function_that_changes_its_arguments_gives_the_eager_result():
    def assign(x, state):
        state[0] = state[0] + x
        return state[0]

    def in_object(x, layer):
        layer.count += 1
        layer.seen.append(x)
        layer.total = layer.total + x.astype("f32")
        return layer.total

    for state in [cw.array([0.0])], {0: cw.array([0.0])}:
        step = cw.compile(assign)
        assert [float(step(np.ones(1), state)) for _ in range(3)] == [1, 2, 3]
        assert float(state[0]) == 3
    step, layer = cw.compile(in_object), Layer(total=cw.array([0.0]), seen=deque(), count=np.zeros(1))
    assert [float(step(np.ones(1), layer)) for _ in range(3)] == [1, 2, 3]
    assert (float(layer.total), len(layer.seen), layer.count) == (3, 3, [3])


def test_a_function_that_fills_a_table_once_is_replayed_afterwards():
    calls, layer = [], Layer(table=None)

    @cw.compile
    def step(x, layer):
        calls.append(1)
        if layer.table is None:
            layer.table = cw.array([2.0]) + 1
        return x * layer.table

    assert [float(step(np.full(1, i), layer)) for i in range(3)] == [0, 3, 6]
    calls.clear()
    assert (float(step(np.full(1, 3), layer)), calls) == (9, [])


def test_a_cache_among_the_arguments_needs_one_recording():
    calls, cache = [], cw.nn.KVCache(1, 8, 4)
    step = cw.compile(lambda layer: calls.append(layer.cache.advance(1)))
    layer = Layer(cache=cache)
    for _ in range(3):
        step(layer)
    assert (len(calls), cache.length) == (1, 3)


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
