"""An integer keeps its value, or the call raises."""

import numpy as np
import pytest

import cera_wgpu as cw

BIG = np.array([[2**24, 2**24 + 1]])
CALLS = {
    "maximum": (lambda a: cw.maximum(a, 0), BIG),
    "clip": (lambda a: cw.clip(a, 0, 2**25), BIG),
    "where": (lambda a: cw.where([1.0], a, 0), BIG),
    "concat": (lambda a: cw.concat([a, a]), [*BIG, *BIG]),
    "max": (cw.max, 2**24 + 1),
    "sum": (cw.sum, 2**25 + 1),
    "take_along_axis": (lambda a: cw.take_along_axis(a, [[1]]), [[2**24 + 1]]),
    "topk": (lambda a: cw.nn.topk(a, 1)[0], [[2**24 + 1]]),
    "argmax": (cw.nn.argmax, [1]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_large_host_integer_is_kept_and_a_replay_refuses_it(name):
    call, expected = CALLS[name]
    assert call(BIG).tolist() == np.asarray(expected).tolist()
    compiled = cw.compile(call)
    compiled(np.array([[1, 2]]))
    with pytest.raises(cw.FormatError, match="round"):
        compiled(BIG)
    assert compiled(cw.array(BIG)).tolist() == np.asarray(expected).tolist()


def test_a_host_integer_that_would_be_rounded_among_floats_is_refused():
    x = cw.array([[0.0, 0.0]])
    for call in lambda: x + BIG, lambda: x == 2**24 + 1, lambda: cw.concat([x, BIG]), lambda: cw.take(BIG, 0):
        with pytest.raises(cw.FormatError, match="16777217 would be rounded"):
            call()
    assert (x + 2**40).tolist() == [[2**40] * 2]
    assert (x / (2**24 + 1)).tolist() == [[0, 0]]


def test_so_is_a_result_of_host_integers_that_would_be_rounded():
    square = cw.compile(lambda a: a * a)
    assert square(np.array([4096, -3])).tolist() == [2**24, 9]
    for call in (
        lambda: square(np.array([4097, 0])),
        lambda: cw.add(2**24, 1),
        lambda: cw.subtract([-1], 2**24),
    ):
        with pytest.raises(cw.FormatError, match="would be rounded"):
            call()


def test_a_sum_that_does_not_fit_raises():
    compiled = cw.compile(lambda x: cw.sum(x, -1))
    for total in compiled, lambda x: cw.sum(x, -1):
        fitting = [[2**31 - 2, 1, 0], [2**31 - 1, 2**31 - 1, -(2**31)]]
        assert total(cw.array(fitting)).tolist() == [2**31 - 1, 2**31 - 2]
        for row in [2**31 - 1, 1, 0], [-(2**31), -(2**31), 0]:
            with pytest.raises(cw.LimitError, match="does not fit i32"):
                total(cw.array([[0, 0, 0], row]))


def test_a_sum_of_small_host_integers_is_exact():
    assert int(cw.sum(np.full(65795, 255, np.uint8))) == 65795 * 255
    assert cw.sum(np.full(3, 255, np.uint8)).dtype == "f32"
