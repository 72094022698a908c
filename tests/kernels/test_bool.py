"""The bool dtype, against NumPy."""

import operator
import pickle

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import normal

import cera_wgpu as cw

X = normal(4, 8)
A, B = X > 0, normal(4, 8, seed=1) > 0


def same(tensor, expected):
    np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)


def test_logic_on_tensors_and_on_arrays():
    a = cw.array(X) > 0
    assert a.dtype == cw.array(A).dtype == cw.array(True).dtype == "bool"
    for function in operator.and_, operator.or_, operator.xor, operator.mul:
        same(function(a, B), function(A, B))
        same(function(B, a), function(B, A))
    same(~a, ~A)
    same(a & True, A)
    same(cw.minimum(A, B), A & B)
    same(cw.maximum(A, B), A | B)
    same(cw.where(B, A, False), A & B)
    same(~cw.array([5, -1]) & 6, np.int32([2, 0]))
    with pytest.raises(cw.FormatError, match="bool or i32"):
        a & X


def test_arithmetic_counts_a_comparison_as_0_or_1():
    a, ones = cw.array(X) > 0, np.int32(A)
    same(a + B, ones + B)
    same(1 - a, 1 - ones)
    same(-a, -ones)
    same(a * X, X * A)
    same(cw.sum(a, 1), ones.sum(1, np.int32))
    assert float(cw.mean(a)) == A.mean()
    np.testing.assert_allclose(a @ X.T, A @ X.T, 1e-5, 1e-6)


def test_moving_elements_keeps_the_dtype():
    a = cw.array(A)
    same(a.T[::-2].reshape(-1), A.T[::-2].reshape(-1))
    same(cw.concat([a, B]), np.concatenate([A, B]))
    same(cw.concat([a, np.int32(B) * 2]), np.int32(np.concatenate([A, B * 2])))
    same(cw.take(a, [3, 0]), A[[3, 0]])
    same(cw.take_along_axis(A, cw.array([[7, 0, 8]])), np.c_[A[:, [7, 0]], [False] * 4])
    same(cw.max(A, 0), A.max(0))
    same(cw.min(a, 0), A.min(0))
    same(cw.nn.argmax(a), np.int32(A.argmax(-1)))


def test_conversions():
    same(cw.array([0.0, -0.0, 0.5, np.nan]).astype("bool"), np.array([False, False, True, True]))
    same(cw.array([0, -2], "bool").astype("i32"), np.int32([0, 1]))
    same(cw.from_blocks(np.int32([0, 7]), "bool", (2,)) + 0, np.int32([0, 1]))
    same(cw.array(A).astype("f16"), np.float16(A))


def test_a_comparison_selects_and_is_no_index():
    t = cw.array([1.0, 2.0, 3.0])
    assert np.arange(3)[t > 1].tolist() == [1, 2]
    assert (t > 1).tolist()[0] is False
    assert 2 in t.reshape(1, 3) and 4 not in t and t in [t]
    with pytest.raises(ValueError, match="truth value"):
        assert t in [t + 1, t]
    with pytest.raises(cw.FormatError, match="integers, got bool"):
        cw.take(X, t > 1)


def test_logic_is_fused():
    select = cw.compile(lambda x, b: ~(x > 0) & b | (x > 1))
    assert len(cw.explain(select, cw.array(X), B)) == 1
    same(select(X, B), ~A & B | (X > 1))


def test_files_and_pickles(tmp_path):
    same(pickle.loads(pickle.dumps(cw.array(A).T[1:])), A.T[1:])
    save_file({"mask": A}, tmp_path / "a.safetensors")
    same(cw.load_safetensors(tmp_path / "a.safetensors")["mask"], A)
    cw.save_gguf(tmp_path / "a.gguf", {"tensor": cw.array(A), "array": A})
    for tensor in cw.load_gguf(tmp_path / "a.gguf").values():
        same(tensor, np.int32(A))
