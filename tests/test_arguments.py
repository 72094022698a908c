"""Arrays as people have them, wrong arguments, and pickles."""

import copy
import pickle

import numpy as np
import pytest
from support import normal, weights

import cera_wgpu as cw

CLEAN = (np.arange(6 * 32, dtype=np.float32).reshape(6, 32) * 7) % 11


def read_only(a):
    a = a.copy()
    a.flags.writeable = False
    return a


def torch_tensor(dtype, **options):
    def convert(a):
        import torch

        return torch.tensor(a.mT.copy(), dtype=getattr(torch, dtype), **options).mT

    return convert


KINDS = {
    "strided": lambda a: a.repeat(2, axis=-1)[..., ::2],
    "fortran": np.asfortranarray,
    "negative strides": lambda a: np.flip(np.flip(a).copy()),
    "read-only": read_only,
    "unaligned": lambda a: np.frombuffer(b"x" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
    **{name: lambda a, name=name: a.astype(name) for name in (">f4", ">f2", ">i4", "f8", "g", "i8", "u1")},
    "lists": lambda a: a.tolist(),
    "memoryview": memoryview,
    "torch": torch_tensor("float32"),
    "torch parameter": torch_tensor("float32", requires_grad=True),
    "torch bf16": torch_tensor("bfloat16"),
}


def results(convert):
    a, q = convert(CLEAN), cw.quantize(CLEAN, "q8_0")
    return [
        cw.array(a, "f32"),
        cw.quantize(a, "q4_0"),
        cw.linear(a, q, convert(CLEAN[:, :6].copy()), residual=convert(CLEAN[:1, :6].copy())),
        a @ q.T,
        cw.swiglu(a, a, a),
        cw.take(a, [5, 0]),
        cw.conv2d(convert(CLEAN.reshape(2, 3, 32)), convert(CLEAN[:2, :12].reshape(3, 2, 2, 2))),
        cw.nn.softmax(a),
        cw.compile(lambda x: x.T.reshape(-1) * 2)(a if hasattr(a, "__array__") else np.array(a)),
        cw.array(CLEAN) * a,
    ]


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.models] * kind.startswith("torch")) for kind in KINDS]
)
def test_any_array_gives_what_a_clean_one_does(kind):
    for ours, clean in zip(results(KINDS[kind]), results(np.array), strict=True):
        np.testing.assert_array_equal(ours, clean)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(np.float16(2), "f16"), (np.ones(3, ">f2"), "f16"), (2.5, "f32"), ([1, 2], "i32"), ([True], "bool")],
)
def test_the_dtype_of_an_upload(value, dtype):
    t = cw.array(value)
    assert (t.dtype, t.shape) == (dtype, np.shape(value))
    np.testing.assert_array_equal(t, value)


def test_changing_an_array_changes_no_result():
    a, indices, blocks = CLEAN.copy(), np.array([1, 2]), bytearray(CLEAN.tobytes())
    tensors = cw.array(a), cw.matmul(a, a.T), cw.take(a, indices), cw.from_blocks(blocks, "f32", a.shape)
    a[:], indices[:], blocks[:] = 0, 0, b""
    tensors[0].numpy()[:] = 0
    for tensor, expected in zip(tensors, (CLEAN, CLEAN @ CLEAN.T, CLEAN[1:3], CLEAN)):
        np.testing.assert_array_equal(tensor, expected)


@pytest.mark.parametrize(
    ("a", "b"), [((0, 3), (3, 2)), ((2, 3), (3, 0)), ((2, 0), (0, 3)), ((0,), (0,)), ((0, 2, 3), (1, 3, 2))]
)
def test_empty_products_are_numpys(a, b):
    a, b = np.ones(a, np.float32), np.ones(b, np.float32)
    np.testing.assert_array_equal(cw.matmul(a, b).numpy(), a @ b, strict=True)
    np.testing.assert_array_equal((cw.array(a).T * 2).reshape(a.shape).numpy(), a * 2, strict=True)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "q4_0", "iq4_nl"])
@pytest.mark.parametrize(("n", "k"), [(0, 32), (3, 0), (0, 0)])
def test_empty_weights(dtype, n, k):
    w = cw.from_blocks(b"", dtype, (n, k))
    assert (w.numpy().shape, w.to_blocks(), pickle.loads(pickle.dumps(w)).shape) == ((n, k), b"", (n, k))
    y = cw.linear(np.ones((2, k)), w, -np.ones(n), activation="relu", residual=3, precision="fast")
    np.testing.assert_array_equal(y.numpy(), np.full((2, n), 3, np.float32), strict=True)
    np.testing.assert_array_equal(cw.swiglu(np.ones(k), w, w).numpy(), np.zeros(n, np.float32), strict=True)
    assert cw.take(w, []).numpy().shape == (0, k)
    np.testing.assert_array_equal(cw.take(w, cw.array([7])), np.full((1, k), np.nan))


@pytest.mark.parametrize(
    ("x", "w", "shape"),
    [
        ((0, 2, 4, 4), (3, 2, 1, 1), (0, 3, 6, 6)),
        ((1, 2, 4, 4), (0, 2, 1, 1), (1, 0, 6, 6)),
        ((1, 0, 4, 4), (3, 0, 3, 3), (1, 3, 4, 4)),
        ((2, 0, 4), (3, 2, 1, 1), (3, 2, 6)),
    ],
)
def test_empty_convolutions_give_the_bias(x, w, shape):
    y = cw.conv2d(np.ones(x), np.ones(w), np.full(w[0], 5), padding=np.array([1, 1]))
    np.testing.assert_array_equal(y.numpy(), np.full(shape, 5, np.float32), strict=True)


X, IMAGE, FILTERS = np.ones((2, 32)), np.ones((4, 5, 5)), np.ones((6, 4, 3, 3))
WRONG = {  # each takes a Q4_0 Tensor of shape (3, 32)
    cw.FormatError: [
        (lambda w: cw.array([1j]), "complex128"),
        (lambda w: cw.linear([["a"]], w), "U1"),
        (lambda w: cw.array(np.array([1, None])), "object"),
        (lambda w: cw.array({"a": 1}), "dict"),
        (lambda w: cw.array(np.ma.masked_less([1.0], 2)), "mask"),
        (lambda w: cw.array([1, 2**31]), "2147483648 does not fit i32"),
        (lambda w: cw.array(X) * 10**30, "64 bits; write it as a float"),
        (lambda w: cw.array([0.5, -(10**20)]), "64 bits; write it as a float"),
        (lambda w: cw.array([1, 1.5], "i32"), "1.5 does not fit i32"),
        (lambda w: cw.array([1, np.nan], "i32"), "nan does not fit i32"),
        (lambda w: cw.array([np.inf, 1e39]), r"1e\+39 does not fit f32"),
        (lambda w: cw.array([70000], "f16"), "70000 does not fit f16"),
        (lambda w: cw.quantize(cw.array([np.nan]), "f32"), "NaN"),
        (lambda w: cw.array(X, "q4"), "'q4'.*q4_0"),
        (lambda w: cw.array(X, np.float32), "float32.*f32"),
        (lambda w: cw.from_blocks([1], "f32", (1,)), "list"),
        (lambda w: cw.from_blocks(np.array([None]), "f32", (2,)), "objects"),
        (lambda w: cw.linear(X, w, activation="tanh"), "'tanh'.*relu"),
        (lambda w: cw.linear(X, w, precision="half"), "'half'.*exact"),
        (lambda w: cw.linear(None, w), "x .*None"),
        (lambda w: cw.swiglu(X, None, w), "gate .*None"),
        (lambda w: cw.linear(w, w), "x .*q4_0"),
        (lambda w: cw.linear(cw.array(X, "i32"), w), "x is an i32"),
        (lambda w: cw.linear(X[:, :3], w.T), r"without \.T"),
        (lambda w: X[:, :3] @ w, r"x @ w\.T"),
        (lambda w: w @ w.T, "only one"),
        (lambda w: w + 1, "q4_0"),
        (lambda w: w.T.reshape(3, 32), r"\.T"),
        (lambda w: w.T.to_blocks(), r"\.T"),
        (lambda w: cw.take(w, [1.0]), "float64"),
        (lambda w: cw.take(w, [True]), "bool"),
        (lambda w: cw.take(w, cw.array([1.0])), "f32"),
        (lambda w: np.asarray(w, copy=False), "copy"),
        (lambda w: cw.nn.Rope(8, scaling="linear"), "mapping.*'linear'"),
        (lambda w: cw.nn.Rope(8, scaling={"type": "divisors", "divisors": 3}), "divisors, got 3"),
    ],
    cw.ShapeError: [
        (lambda w: cw.array([[1], [1, 2]]), "inhomogeneous"),
        (lambda w: cw.quantize(np.ones((2, 33)), "q4_0"), r"32.*\(2, 33\)"),
        (lambda w: cw.quantize(1.5, "q4_0"), r"32.*\(\)"),
        (lambda w: cw.from_blocks(bytes(17), "q4_0", (32,)), "18 bytes, got 17"),
        (lambda w: cw.from_blocks(b"", "f32", (-1, 0)), r"\(-1, 0\)"),
        (lambda w: cw.from_blocks(bytes(4), "f32", (1.0,)), r"\(1.0,\)"),
        (lambda w: cw.linear(np.ones((2, 31)), w), r"\(2, 31\).*\(3, 32\)"),
        (lambda w: cw.linear(1, w), r"\(\)"),
        (lambda w: cw.linear(X, X[0]), r"\(32,\)"),
        (lambda w: cw.linear(np.ones((4, 1, 32)), w.reshape(3, 1, 32)), r"\(3, 1, 32\).*\(4, 1, 32\)"),
        (lambda w: cw.linear(X, w, np.ones(2)), r"bias.*\(2,\).*\(2, 3\)"),
        (lambda w: cw.linear(X, w, residual=np.ones((2, 2, 3))), r"residual.*\(2, 2, 3\)"),
        (lambda w: cw.matmul(X, X), r"\(2, 32\) and \(2, 32\)"),
        (lambda w: cw.matmul(X, 2), r"\(\)"),
        (lambda w: cw.matmul(np.ones((2, 1, 1)), np.ones((3, 1, 1))), r"\(2,\) and \(3,\)"),
        (lambda w: cw.swiglu(X, w, X), r"\(3, 32\) and \(2, 32\)"),
        (lambda w: cw.array(X) + np.ones(3), r"\(2, 32\) and \(3,\)"),
        (lambda w: cw.array(X).reshape(5, -1), r"\(2, 32\) to \(5, -1\)"),
        (lambda w: cw.array(X).reshape(-1, -1, 64), r"\(-1, -1, 64\)"),
        (lambda w: w.reshape(96), r"\(3, 32\).*\(96,\)"),
        (lambda w: cw.array(X[0]).mT, r"\(32,\)"),
        (lambda w: bool(w), r"\(3, 32\)"),
        (lambda w: cw.take(w, [0, 3]), "index 3 .* 3 rows"),
        (lambda w: cw.take(w, [-1]), "index -1"),
        (lambda w: cw.take(w, np.uint64([2**32])), "index 4294967296"),
        (lambda w: cw.take(X[0], [0]), r"\(32,\)"),
        (lambda w: cw.conv2d(X, FILTERS), r"\(2, 32\)"),
        (lambda w: cw.conv2d(IMAGE, FILTERS, groups=2), "2 groups"),
        (lambda w: cw.conv2d(IMAGE, FILTERS, groups=1.0), "groups.*1.0"),
        (lambda w: cw.conv2d(IMAGE, FILTERS, np.ones(5)), r"\(6,\).*\(5,\)"),
        (lambda w: cw.conv2d(IMAGE, FILTERS, stride=0), "stride.*0"),
        (lambda w: cw.conv2d(IMAGE, FILTERS, padding=(1, 1, 1)), r"padding.*\(1, 1, 1\)"),
        (lambda w: cw.conv2d(IMAGE, FILTERS, padding="full"), "padding.*'full'"),
        (lambda w: cw.conv2d(IMAGE, FILTERS, padding="same", stride=2), r"\(2, 2\)"),
        (lambda w: cw.conv2d(IMAGE, FILTERS, dilation=3), r"dilation \(3, 3\)"),
        (lambda w: cw.nn.Rope(8)([[1], [1, 2]]), "inhomogeneous"),
        (lambda w: cw.nn.attention(cw.nn.KVCache(1, 8, 4), [[1], [1, 2]]), "inhomogeneous"),
    ],
    cw.LimitError: [
        (lambda w: cw.nn.Rope(2**40), "head size up to 16384"),
        (lambda w: cw.nn.KVCache(np.int32(2**20), 8, np.int32(2**12)), "one binding"),
        (lambda w: cw.nn.KVCache(1, 513, 4), "head size up to 512"),
        (lambda w: cw.nn.rms_norm(*[np.broadcast_to(1.0, 2**21 + 1)] * 2), "2097153 .* 2097152"),
    ],
    cw.DeviceError: [
        (lambda w: cw.array(X, device="cuda"), "'cuda'"),
        (lambda w: cw.array(w, device=0), "got 0"),
        (lambda w: pickle.dumps(w.device), "pickled"),
    ],
}


@pytest.mark.parametrize(("kind", "call", "message"), [(k, *case) for k in WRONG for case in WRONG[k]])
def test_a_wrong_argument_is_named_before_any_launch(device, kind, call, message):
    w, counts = weights("q4_0", 3, 32)[0], (device.pipelines.hits, device.pipelines.misses)
    with pytest.raises(kind, match=message) as caught:
        call(w)
    assert (device.pipelines.hits, device.pipelines.misses) == counts
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "i32", "q4_0", "q6_k"])
def test_tensors_and_their_views_pickle(dtype):
    t = cw.array(np.round(9 * normal(2, 3, 256)), dtype)
    for view in t, t.T, t.mT.T, t.reshape(6, 256):
        twin = pickle.loads(pickle.dumps(view))
        assert (twin.dtype, twin.shape) == (dtype, view.shape)
        np.testing.assert_array_equal(twin, view)
    assert copy.copy(t) is copy.deepcopy(t) is t


def test_a_stored_pickle_still_loads():
    stored = (
        b"\x80\x04ccera_wgpu.tensor\n_unpickle\n(C\x12\x00\x40"
        + b"\x9a" * 16
        + b"\x8c\x04q4_0K\x01K\x20\x86K\x01K\x00\x86tR."
    )
    t = pickle.loads(stored)
    assert (t.dtype, t.shape) == ("q4_0", (32, 1))
    assert t.numpy().ravel().tolist() == [4] * 16 + [2] * 16
