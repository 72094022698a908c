"""Elementwise functions, conversions and their fusion, against NumPy."""

import operator

import numpy as np
import pytest
from scipy import special
from support import ACTIVATIONS, normal, weights

import cera_wgpu as cw
from cera_wgpu.ops import fusion

equal = np.testing.assert_array_equal
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EDGES = [0, 1e-20, 1e-3, 0.29, 0.5, 0.9999, 1, 1.001, 2, 2.5, 3, 15, 17, 88, 100, 1e20, np.inf, np.nan]
VALUES = np.float32([*EDGES, *(-x for x in map(float, EDGES)), *4 * normal(64)])
WIDE = VALUES.astype(np.float64)

UNARY = {
    "exp": (cw.exp, np.exp),
    "log": (cw.log, np.log),
    "sqrt": (cw.sqrt, np.sqrt),
    "tanh": (cw.tanh, np.tanh),
    "abs": (cw.abs, np.abs),
    "negative": (operator.neg, np.negative),
    "square": (lambda x: x**2, np.square),
    "relu": (cw.nn.relu, ACTIVATIONS["relu"]),
    "sigmoid": (cw.nn.sigmoid, special.expit),
    "silu": (cw.nn.silu, lambda x: x * special.expit(x)),
    "gelu": (cw.nn.gelu, lambda x: x * special.ndtr(x)),
    "gelu_tanh": (lambda x: cw.nn.gelu(x, approximate="tanh"), ACTIVATIONS["gelu"]),
}
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


@pytest.mark.parametrize("name", UNARY)
def test_a_function_of_one_argument(name):
    ours, theirs = UNARY[name]
    floor = 3e-7 if name.startswith("gelu") else 1e-35  # PyTorch's 1 + erf cancels as badly
    np.testing.assert_allclose(ours(cw.array(VALUES)), np.float32(theirs(WIDE)), 1e-5, floor)


def test_functions_of_two_arguments():
    a, b, x = VALUES[:, None], VALUES, cw.array(VALUES[:, None])
    for function in operator.sub, operator.truediv:
        np.testing.assert_allclose(function(x, b), function(a, b), 1e-6, 1e-37)
    np.testing.assert_allclose(x**b, np.float32(WIDE[:, None] ** WIDE), 3e-5, 1e-37)
    equal(cw.maximum(x, b), np.maximum(a, b))
    equal(cw.minimum(x, b), np.minimum(a, b))
    equal(cw.where(x, b, -1), np.where(a, b, -1))
    for compare in COMPARISONS:
        equal(compare(x, b).numpy(), compare(a, b), strict=True)
    equal(cw.array([[-3.0], [7.0]]) ** [0, 1, 3, 4], [[1, -3, -27, 81], [1, 7, 343, 2401]])


def test_an_array_or_a_number_can_come_first():
    a, x = np.float32([1, 2, 4]), cw.array([2.0, 2.0, 2.0])
    for function in operator.sub, operator.truediv, operator.pow, operator.lt, operator.ne:
        equal(function(a, x), function(a, 2))
        equal(function(3, x), [function(3, 2)] * 3)
    equal(np.signbit((x * -0.0).numpy()), ~np.signbit((x * 0.0).numpy()))


def test_integers_stay_exact():
    a = np.int32([2**24 + 1, -7, 2**31 - 1, 0])
    x = cw.array(a)
    for function in operator.add, operator.sub, operator.mul:
        equal(function(x, 3).numpy(), function(a, 3), strict=True)
    equal(abs(-x).numpy(), abs(a), strict=True)
    equal(cw.where(x == 2**24, 1, cw.maximum(x, -2)).numpy(), np.maximum(a, -2), strict=True)
    assert [t.dtype for t in (x / 2, x**2, x + 0.5, cw.maximum([1], 2))] == ["f32"] * 4
    equal(x[1:2] * 0.5, [-3.5])
    with pytest.raises(cw.FormatError, match="does not fit i32"):
        x + 2**31


def test_a_tensor_still_hashes_by_identity():
    x, y = cw.array([1.0, 2.0]), cw.array([1.0, 2.0])
    assert {x: 1, y: 2}[y] == 2
    assert x not in [None, "x"]
    assert (x.tolist(), float(x[1]), int(x[:1])) == ([1.0, 2.0], 2.0, 1)
    equal(np.from_dlpack(x[::-1]), np.float32([2, 1]), strict=True)


def test_astype_rounds_as_numpy_does():
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    equal(cw.array(every).astype("f32").numpy(), np.float32(every), strict=True)
    ties = np.float32(every[:-1]) / 2 + np.float32(every[1:]) / 2
    a = np.concatenate(
        [ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [65519, 65520, 1e9]], dtype="f4"
    )
    equal(cw.array(a).astype("f16").numpy(), np.float16(a), strict=True)
    equal(cw.array(a[abs(a) < 1e38]).astype("bf16"), cw.array(a[abs(a) < 1e38], "bf16"))
    equal(cw.array([2.9, -2.9, np.nan, 3e9]).astype("i32"), [2, -2, -(2**31), -(2**31)])
    equal(cw.array([3, -2049]).astype("f16").numpy(), np.float16([3, -2049]), strict=True)


def test_astype_from_a_quantized_view():
    w, values = weights("q4_0", 3, 10, 32)
    equal(w[:, 1::3].T.astype("f16").numpy(), np.float16(values[:, 1::3].T), strict=True)
    with pytest.raises(cw.FormatError, match="quantize"):
        w.astype("q8_0")


def test_compile_fuses_a_chain():
    def chain(x, bias, ids):
        y = x * 2 + bias
        return cw.where(ids > 0, cw.tanh(y) * y, -y).astype("f16")

    arguments = normal(5, 8), normal(8), cw.array([[1], [0], [2], [0], [1]])
    fused = cw.compile(chain)
    assert len(cw.explain(fused, cw.array(arguments[0]), *arguments[1:])) == 1
    with cw.profile() as profile:
        y = fused(*arguments)
    assert sum(row.calls for row in profile.rows) == 1
    np.testing.assert_allclose(y, chain(cw.array(arguments[0]), *arguments[1:]), rtol=1e-3)


def test_a_chain_is_cut_to_fit_and_shared_results_are_right():
    def chain(xs):
        total = first = xs[0] + 1
        for x in xs[1:]:
            total = total + x
        for _ in range(fusion.MOST_CALLS):
            total = total + total
        return first, total, cw.sum(total[1:])

    xs = [np.float32([i, 1, 2, 3]) for i in range(10)]
    first, total, rest = cw.compile(chain)(xs)
    equal(first, xs[0] + 1)
    equal(total, expected := (sum(xs) + 1) * 2**fusion.MOST_CALLS)
    equal(rest, expected[1:].sum())
    assert type(total) is cw.Tensor


def test_a_host_index_out_of_range_raises_under_compile_too():
    w = cw.array(a := normal(5, 4))
    rows = cw.compile(lambda ids: cw.take(w, ids[1:].T.reshape(-1)))
    for bad in 5, -1:
        with pytest.raises(IndexError, match=f"index {bad} .* 5 rows"):
            rows(np.array([[0, 0], [1, 2], [3, bad]]))
        equal(rows(np.array([[9, 9], [1, 2], [3, 4]])), a[[1, 3, 2, 4]])
    assert np.isnan(rows(cw.array([[0, 0], [5, 5], [5, 5]])).numpy()).all()
    with pytest.raises(IndexError, match="index 4 "):
        cw.compile(lambda ids: cw.take_along_axis(w, ids))(np.array([[4]]))
