"""The array API standard's elementwise functions, against NumPy."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import normal

import cera_wgpu as cw

equal = np.testing.assert_array_equal
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EDGES = [0, 2e-38, 1e-20, 1e-3, 0.1, 0.25, 0.34, 0.5, 0.785, 0.9999, 1, 1.0001, 1.5, 2, 2.5, 3, 8, 19, 21, 89]
EDGES += [1000, 2**23 + 1, 2e9, 1e20, 3e38, np.inf, np.nan]
VALUES = np.float32([*EDGES, *(-x for x in map(float, EDGES)), *normal(37), *4 * normal(37, seed=1)])
INTEGERS = np.int32([0, 1, -1, 2, -2, 3, 7, -7, 31, 32, 33, 2**24 + 1, -(2**24) - 1, 2**31 - 1, -(2**31), 99])
FLOATS = arrays(np.float32, 16, elements=st.floats(width=32, allow_subnormal=False))

ROUNDED = "acos acosh asin asinh atan atanh cos cosh expm1 log10 log1p log2 reciprocal sin sinh square tan"
ROUNDED += " atan2 floor_divide hypot logaddexp"
EXACT = "ceil floor isfinite isinf isnan logical_not positive round sign signbit trunc"
EXACT += " copysign logical_and logical_or logical_xor nextafter remainder"


def check(name, a, b):
    """In one shape, so that each function compiles one kernel."""
    theirs = np.rint if name == "round" else getattr(np, name)
    operands = [np.ravel(x) for x in np.broadcast_arrays(a, b[:, None])][: theirs.nin]
    y = getattr(cw, name)(*map(cw.array, operands)).numpy()
    expected = theirs(*operands) if name in EXACT.split() else np.float32(theirs(*np.float64(operands)))
    assert y.dtype == expected.dtype
    # A device may flush subnormals, and its exp has an error that grows with the argument.
    error = 0 if name in EXACT.split() else 1e-5 if name in ("cosh", "expm1", "sinh") else 3e-6
    np.testing.assert_allclose(y, expected, error, 3e-7 if name == "logaddexp" else 1.2e-38)
    equal(np.signbit(y[abs(expected) > 1e-6]), np.signbit(expected[abs(expected) > 1e-6]))


@pytest.mark.parametrize("name", ROUNDED.split() + EXACT.split())
def test_a_function_of_floats(name):
    check(name, VALUES, VALUES)
    settings(max_examples=10)(given(FLOATS, FLOATS)(lambda a, b: check(name, a, b)))()


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_trigonometry_is_right_for_every_size(name):
    every_exponent = np.random.default_rng(0).integers(0x30000000, 0x7F800000, 20000, np.uint32).view("f4")
    nearest_to_quarter_turns = np.float32(np.arange(1, 100001) * (np.pi / 2))
    x = np.concatenate(
        [every_exponent, nearest_to_quarter_turns, np.float32([16367173 * 2.0**72, 0, 1, 8191])]
    )
    np.testing.assert_allclose(getattr(cw, name)(x), getattr(np, name)(np.float64(x)), 1e-6)


def test_whole_results_and_signed_zeros_are_exact():
    equal(cw.log2(2.0 ** np.arange(-149, 127)), np.arange(-149, 127))
    equal(cw.log10(10.0 ** np.arange(8)), np.arange(8))
    zeros = np.float32([0.0, -0.0, 0.0, -0.0])
    for name in "sin", "tan", "asin", "atan", "sinh", "asinh", "atanh", "expm1", "log1p", "ceil", "round":
        equal(np.signbit(getattr(cw, name)(zeros).numpy()), np.signbit(zeros), name)
    equal(cw.atan2(zeros, zeros[[0, 0, 1, 1]]), np.float32([0, 0, np.pi, -np.pi]))
    equal(
        cw.array([1.0, 6, -6, 0.3]) // [0.1, 2, 2, 0.1],
        np.float32([1, 6, -6, 0.3]) // np.float32([0.1, 2, 2, 0.1]),
    )


@pytest.mark.parametrize("function", [operator.floordiv, operator.mod, operator.lshift, operator.rshift])
def test_an_operator_of_integers(function):
    a, b = (np.ravel(x) for x in np.broadcast_arrays(INTEGERS, INTEGERS[:, None]))
    equal(function(cw.array(a), b).numpy(), function(a, b), strict=True)
    equal(function(a, cw.array(b)).numpy(), function(a, b), strict=True)


def test_integers_are_never_rounded():
    whole = cw.compile(lambda x: cw.sign(x) + cw.square(+cw.trunc(cw.round(cw.ceil(cw.floor(x))))))
    equal(whole(cw.array(INTEGERS)).numpy(), np.sign(INTEGERS) + np.square(INTEGERS), strict=True)
    equal(cw.clip(INTEGERS, -5, 2**24 + 1).numpy(), INTEGERS.clip(-5, 2**24 + 1), strict=True)
    with pytest.raises(cw.FormatError, match="16777217"):
        cw.remainder([2**24 + 1], 2.0)
    with pytest.raises(cw.FormatError, match="takes bool or i32"):
        cw.array([1.5]) << 1


def test_each_operator_has_a_function():
    a, b = np.int32([1, 2, 3, 4]), np.int32([2, 2, 2, 2])
    names = "add subtract multiply divide pow equal not_equal less less_equal greater greater_equal"
    for name in [*names.split(), "bitwise_and", "bitwise_or", "bitwise_xor"]:
        np.testing.assert_allclose(getattr(cw, name)(cw.array(a), cw.array(b)), getattr(np, name)(a, b), 1e-6)


def test_clip():
    x = cw.array(VALUES)
    for low, high in (-1, 2), (None, 0.5), (VALUES[::-1], None), (None, None), (3, 1):
        equal(cw.clip(x, min=low, max=high), np.clip(VALUES, low, high))
    assert len(cw.explain(x.clip, 0, 1)) == 1


def test_compile_fuses_them_with_creation_and_broadcasts():
    def chain(x):
        y = cw.broadcast_to(cw.sin(x), (3, 8)) + cw.ones((3, 1))
        return cw.where(cw.isnan(y), cw.zeros_like(y), cw.clip(cw.log1p(y) % 1, 0.1, 0.9))

    x = cw.array(a := VALUES[20:28])
    assert len(cw.explain(cw.compile(chain), x)) == 1
    expected = np.nan_to_num(np.clip(np.log1p(np.sin(a) + 1) % 1, 0.1, 0.9))
    np.testing.assert_allclose(cw.compile(chain)(x), [expected] * 3, 1e-5)
