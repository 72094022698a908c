"""The array API standard's creation, manipulation and statistics, against NumPy; and einops."""

import numpy as np
import pytest
from einops import array_api as einops
from einops import rearrange, reduce, repeat
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from support import convolved, normal, normed, weights

import cera_wgpu as cw
from cera_wgpu.formats import transfer
from cera_wgpu.planning import rows

equal, close = np.testing.assert_array_equal, np.testing.assert_allclose
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ELEMENTS = {
    "f4": st.sampled_from([0.0, -0.0, 0.5, 1, -1, 2, -1.5, 1, 2, np.nan, np.inf, -np.inf]),
    "i4": st.integers(-1, 1),
    "?": st.booleans(),
}


@st.composite
def views(draw, dtypes=tuple(ELEMENTS), most_axes=3):
    """An array and an equal Tensor, both sliced and transposed. An axis may be empty."""
    dtype, shape = (
        draw(st.sampled_from(dtypes)),
        draw(array_shapes(max_dims=most_axes, min_side=2, max_side=5)),
    )
    a = draw(arrays(dtype, shape, elements=ELEMENTS[dtype], fill=st.nothing()))
    slices = st.sampled_from([np.s_[:], np.s_[1:], np.s_[::-1], np.s_[::2], np.s_[:], np.s_[2:]])
    index, order = tuple(draw(slices) for _ in shape), draw(st.permutations(range(len(shape))))
    return a[index].transpose(order), cw.array(a)[index].transpose(order)


def same(ours, theirs):
    if isinstance(theirs, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            same(*pair)
    else:
        equal(ours.numpy(), theirs, strict=True)


MANIPULATIONS = {
    "broadcast_arrays": lambda xp, x, axis, n: xp.broadcast_arrays(x[None], xp.expand_dims(x, axis=0)[:1]),
    "broadcast_to": lambda xp, x, axis, n: xp.broadcast_to(x[..., None], (2, *x.shape, n)),
    "expand_dims": lambda xp, x, axis, n: xp.expand_dims(x, axis=axis),
    "flip": lambda xp, x, axis, n: (xp.flip(x), xp.flip(x, axis=axis)),
    "moveaxis": lambda xp, x, axis, n: xp.moveaxis(x[None], (0, axis % x.ndim + 1), (-1, 0)),
    "repeat": lambda xp, x, axis, n: (xp.repeat(x, n), xp.repeat(x, np.arange(x.shape[axis]), axis=axis)),
    "reshape": lambda xp, x, axis, n: (
        xp.reshape(x, (1, x.size), copy=True),
        x.flatten(),
        x.swapaxes(0, axis),
    ),
    "roll": lambda xp, x, axis, n: (xp.roll(x, -n), xp.roll(x, (n, 7), axis=(axis, 0))),
    "split": lambda xp, x, axis, n: xp.split(x, [n, -1, 9], axis),
    "squeeze": lambda xp, x, axis, n: (x.squeeze(), xp.squeeze(x[None], axis=0)),
    "stack": lambda xp, x, axis, n: (xp.stack([x, x], axis=axis), xp.unstack(x, axis=axis)),
    "take": lambda xp, x, axis, n: xp.take(x, np.arange(-x.shape[axis], 0, 2)[None], axis=axis),
    "tile": lambda xp, x, axis, n: xp.tile(x, (n, 2)),
    "triangles": lambda xp, x, axis, n: (xp.tril(x[None], k=n - 1), xp.triu(x[None], k=-n)),
    "diff": lambda xp, x, axis, n: xp.diff(x, n=n, axis=axis, append=x),
    "like": lambda xp, x, axis, n: (xp.zeros_like(x), xp.ones_like(x), xp.full_like(x, n)),
}


@pytest.mark.parametrize("name", MANIPULATIONS)
@settings(max_examples=10)
@given(views(most_axes=2), st.integers(-1, 0), st.integers(0, 3))
def test_a_manipulation(name, pair, axis, n):
    a, x = pair
    same(MANIPULATIONS[name](x.__array_namespace__(), x, axis, n), MANIPULATIONS[name](np, a, axis, n))


def test_moving_elements_keeps_their_dtype():
    for a in np.float16([[1.5, 2], [3, 4]]), np.int32([[2**24 + 1, 2], [3, -(2**31)]]):
        for name in "broadcast_to", "repeat", "roll", "tile", "triangles":
            same(MANIPULATIONS[name](cw, cw.array(a), 0, 2), MANIPULATIONS[name](np, a, 0, 2))
    w, values = weights("q4_0", 6, 32)
    close(cw.expand_dims(cw.split(cw.flip(w, 0), 2)[1], 0), values[None, 2::-1])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_pad(mode):
    a = np.arange(12, dtype=np.int32).reshape(3, 4) + 2**24
    for widths in 1, (0, 9), ((7, 2), (0, 1)):
        same(cw.pad(cw.array(a)[::-1], widths, mode), np.pad(a[::-1], widths, mode))
    same(cw.pad(a[:1], 2, mode), np.pad(a[:1], 2, mode))


def test_pad_with_values():
    a, values = normal(3, 4), ((np.nan, -np.inf), (1, 2))
    same(cw.pad(a, 1, constant_values=values), np.pad(a, 1, constant_values=values))
    same(cw.pad(a[:0] > 0, 1, constant_values=True), np.pad(a[:0] > 0, 1, constant_values=True))


def test_creation():
    same(cw.zeros((2, 0)), np.zeros((2, 0), "f4"))
    same(cw.ones(3, dtype=cw.float16), np.ones(3, "f2"))
    same([cw.full((), 2**24 + 1), cw.full(2, True)], [np.int32(2**24 + 1), np.ones(2, bool)])
    same(cw.eye(3, 5, k=1), np.eye(3, 5, k=1, dtype="f4"))
    same(cw.asarray(cw.array([1.9]), dtype=cw.int32), np.int32([1]))
    same(cw.from_dlpack(np.float32([1, 2])), np.float32([1, 2]))
    vectors = np.float32([1, 2]), np.float32([3, 4, 5]), np.float32([6])
    for indexing in "xy", "ij":
        same(cw.meshgrid(*vectors, indexing=indexing), np.meshgrid(*vectors, indexing=indexing))
    for limits in (5,), (5, 2), (9, -3, -4), (2**31 - 3, 2**31), (-(2**31), 2**31, 2**32 - 1):
        same(cw.arange(*limits), np.int32(np.arange(*limits)))
    same(cw.arange(0, 1, 0.1), np.float32(np.arange(0, 1, 0.1)))
    same(cw.linspace(-1, 1, 101), np.float32(np.linspace(-1, 1, 101)))
    same(cw.linspace(-5, 5, 7, dtype="i32"), np.linspace(-5, 5, 7, dtype="i4"))


@settings(max_examples=30)
@given(*[st.floats(-1e38, 1e38)] * 2, st.integers(0, 300), st.booleans())
def test_linspace_rounds_once(start, stop, num, endpoint):
    expected = np.linspace(start, stop, num, endpoint=endpoint)
    floor = 1e-15 * max(abs(start), abs(stop)) + 1.2e-38
    close(cw.linspace(start, stop, num, endpoint=endpoint), expected, 6e-8, floor)


STATISTICS = "all any argmax argmin count_nonzero cumulative_prod cumulative_sum prod std var".split()  # noqa: SIM905


def check_statistic(name, a, x, tolerance=1e-5, **options):
    try:
        expected = getattr(np, name)(np.float64(a) if a.dtype.kind == "f" else a, **options)
    except ValueError:
        with pytest.raises(cw.ShapeError, match="empty axis"):
            getattr(cw, name)(x, **options)
        return
    y = getattr(cw, name)(x, **options).numpy()
    assert (y.shape, y.dtype.kind) == (np.shape(expected), np.asarray(expected).dtype.kind)
    close(y, expected, tolerance if y.dtype.kind == "f" else 0)


@pytest.mark.parametrize("name", STATISTICS)
@settings(max_examples=12)
@given(views(most_axes=2), st.sampled_from([0, -1, None]), st.booleans())
def test_a_statistic(name, pair, axis, flag):
    if name.startswith("cumulative"):
        check_statistic(name, *pair, axis=axis or 0, include_initial=flag)
    else:
        correction = {"correction": flag} if name in ("std", "var") else {}
        check_statistic(name, *pair, axis=axis, keepdims=flag, **correction)


@pytest.mark.parametrize("name", ["argmax", "count_nonzero", "cumulative_sum", "var"])
def test_long_axes_in_parts_and_in_several_bindings(name, open_device):
    a = np.round(np.abs(normal(140000)) * 2) + 1000 * (name == "var")  # with ties, and far from zero
    for shape, axis in ((1, -1), 1), ((-1, 4), 0):
        check_statistic(name, a.reshape(shape), cw.array(a.reshape(shape)), axis=axis)
    x = cw.array(a := a[:4800].reshape(2, 2400), device=open_device(max_storage_buffer_binding_size=4096))
    check_statistic(name, a[:, ::-1], x[:, ::-1], axis=1)
    check_statistic(name, a, x, axis=0)
    if name in ("count_nonzero", "var"):
        check_statistic(name, a[:, 1:], x[:, 1:], axis=(0, 1))


def test_statistics_of_integers_are_exact_or_raise():
    a = np.int32([-(2**31), 2**24, 2**24 + 1, -(2**31)])
    assert [int(y) for y in (cw.argmax(a), cw.argmin(a), cw.argmax(a[::3]))] == [2, 0, 0]
    same(cw.cumulative_sum(a[:3]), np.cumsum(a[:3], dtype="i4"))
    assert cw.prod([3] * 19).item() == 3**19
    assert cw.prod([2**30] * 7 + [0]).item() == 0
    for call in cw.prod, cw.cumulative_prod, cw.compile(cw.cumulative_sum):
        with pytest.raises(cw.LimitError, match="does not fit i32"):
            call(cw.array([2**30, 2**30, 1, -(2**30)]))
    assert cw.sum(cw.array([2**30] * 4), dtype="f32").item() == 2**32


@pytest.mark.parametrize("polls", [0, 4])
def test_workgroups_that_share_a_long_row(polls, monkeypatch, open_device):
    """With no polls, each workgroup works out every part by itself."""
    device = open_device(max_storage_buffer_binding_size=(1 << 20) + 16 * polls)  # with plans of its own
    smallest, largest = device.profile.subgroup_sizes
    if not device.profile.subgroups or smallest != largest:
        pytest.skip("it needs subgroups of one size")
    monkeypatch.setattr(rows, "_sharing", lambda *_: rows.Sharing(2 * smallest, 1, polls))
    a, gains = normal(5, length := 125 * smallest + polls // 4), normal(length)
    x = cw.array(a + 50, device=device)
    assert "layer_norm_parts" in str(cw.explain(cw.nn.layer_norm, x))
    close(cw.nn.layer_norm(x, gains, gains), normed(a - a.mean(1, keepdims=True), gains) + gains, 1e-4, 1e-4)
    a[1, :300], a[2, 400], a[3], a[4, 5] = -np.inf, np.nan, -np.inf, np.inf
    expected = np.exp(a) / np.exp(a).sum(1, keepdims=True) * np.array([1, 1, 1, 1, np.nan])[:, None]
    x = cw.array(a, device=device)
    close(cw.nn.softmax(x), expected, 1e-5)
    close(cw.nn.log_softmax(x), np.log(expected), 1e-5)


def test_numpys_methods():
    x = cw.array(a := normal(4, 8))
    for name in "sum", "prod", "mean", "std", "var", "max", "min", "any", "all", "argmax", "argmin", "cumsum":
        close(getattr(x, name)(1), getattr(a, name)(1), 1e-5, 1e-6)
        host = getattr(np, name)(x, 1)  # NumPy's functions give arrays
        equal(host, getattr(a, name)(1), strict=True)
    close(x.std(1, ddof=1), a.std(1, ddof=1), 1e-5)
    close(x.round(2), a.round(2), 1e-6)
    assert np.concatenate([x, x]).shape == (8, 8)
    assert (x[0, 0].item(), f"{x[0, 0]:.2f}") == (a[0, 0].item(), f"{a[0, 0]:.2f}")
    assert "abcdefgh"[x[0].argmax()] == "abcdefgh"[a[0].argmax()]


def test_einops():
    x = cw.array(a := normal(2, 4, 6))
    same(
        einops.rearrange([x, x], "n b c (h w) -> b (n h) (w c)", h=2),
        rearrange([a, a], "n b c (h w) -> b (n h) (w c)", h=2),
    )
    same(einops.repeat(x, "b c w -> b (c 2) w"), repeat(a, "b c w -> b (c 2) w"))
    same(einops.reduce(x, "b c (w 2) -> b w", "max"), reduce(a, "b c (w 2) -> b w", "max"))
    same(einops.unpack(*einops.pack([x, x[:, 0]], "b *"), "b *"), [a, a[:, 0]])


def test_dtypes_can_be_asked_about():
    for ours, theirs in (cw.float32, np.float32), (cw.float16, np.float16):
        info = np.finfo(theirs)
        assert cw.finfo(ours)[:5] == (info.bits, info.eps, info.max, info.min, info.smallest_normal)
    assert cw.iinfo(cw.arange(1)).min == np.iinfo(np.int32).min
    assert [cw.isdtype(dtype, ("bool", "real floating")) for dtype in ("bool", "i32", "bf16")] == [1, 0, 1]
    assert [cw.result_type("bool", dtype) for dtype in ("bool", "i32", "f16")] == ["bool", "i32", "f32"]
    assert [cw.can_cast(dtype, "f32") for dtype in ("bool", "i32", "f16")] == [1, 0, 1]


def test_a_name_that_is_left_out_says_so():
    for owner, name in (cw, "sort"), (cw, "unique_values"), (cw, "complex64"), (cw.ones(1), "nonzero"):
        assert not hasattr(owner, name)
        with pytest.raises(cw.Error, match=f"{name} is left out"):
            getattr(owner, name)
    with pytest.raises(AttributeError, match="calls it concat"):
        _ = cw.concatenate


WRONG = {
    "negative": lambda x: cw.zeros((2, -1)),
    "does not fit i32": lambda x: cw.arange(2**31 - 1, 2**31 + 1),
    "1.5 does not fit i32": lambda x: cw.pad(cw.arange(2), 1, constant_values=1.5),
    "32-bit indices": lambda x: cw.arange(0, 1e30, 0.5),
    "finite": lambda x: cw.linspace(0, np.inf, 3),
    "cannot be 0": lambda x: cw.arange(0, 1, 0),
    "quantize makes": lambda x: cw.ones(32, dtype="q8_0"),
    "without a copy": lambda x: cw.reshape(x.T, -1, copy=False),
    "size 1": lambda x: cw.squeeze(x, 0),
    "does not broadcast": lambda x: cw.broadcast_to(x, (3,)),
    "of one shape": lambda x: cw.stack([x, x.T]),
    "2 equal parts": lambda x: cw.split(x, 2, 1),
    "depend on the data": lambda x: cw.repeat(x, cw.arange(2), axis=0),
    "needs an axis": lambda x: cw.cumulative_sum(x),
    "pair for each axis": lambda x: cw.pad(x, (1, 2, 3)),
    "unknown mode": lambda x: cw.pad(x, 1, "replicate"),
    "NCL": lambda x: cw.conv1d(x, x),
    "multiple of 2": lambda x: cw.nn.group_norm(x, 2),
    "cannot resize": lambda x: cw.nn.interpolate(x[None], scale_factor=0.1),
    "2 more axes": lambda x: cw.nn.interpolate(x[None], 4, mode="bilinear"),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_argument_is_named(message):
    with pytest.raises(cw.Error, match=message):
        WRONG[message](cw.array(normal(2, 3)))


def test_str_shows_what_numpy_would_and_reads_no_more(monkeypatch):
    sizes, download = [], transfer.download
    monkeypatch.setattr(transfer, "download", lambda *args: sizes.append((y := download(*args)).size) or y)
    a, (w, _) = normal(40, 5, 64), weights("q4_0", 50, 64)
    x = cw.array(a)
    for tensor in x, x[::-1, 1:].T, x[0, 0, 0], x[:0], x[0, :2, :3], x > 0, w, w[1:].T:
        expected = str(tensor.numpy())
        assert str(tensor) == f"{tensor}" == expected
        assert sizes[-1] <= 4 * 6 * 5 * 6
    sizes.clear()
    assert repr(x) == cw.compile(str)(x) == "Tensor(shape=(40, 5, 64), dtype='f32')"
    assert not sizes


def test_conv1d():
    x, w, bias = normal(2, 4, 19), normal(6, 2, 3), normal(6)
    expected = convolved(x[:, :, None], w[:, :, None], bias, (1, 2), (0, 3), (1, 2), 2)[:, :, 0]
    options = {"stride": 2, "padding": 3, "dilation": (2,), "groups": 2}
    close(cw.conv1d(x, w, bias, **options), expected, 1e-5, 1e-5)
    close(cw.conv1d(x[0], w, bias, **options, residual=expected[0]), 2 * expected[0], 1e-5, 1e-5)


def test_group_norm():
    x, gains, bias = normal(2, 6, 3, 4), normal(6), normal(6, seed=1)
    groups = x.reshape(2, 3, -1)
    expected = normed(groups - groups.mean(2, keepdims=True), 1).reshape(x.shape)
    close(
        cw.nn.group_norm(x, 3, gains, bias), expected * gains[:, None, None] + bias[:, None, None], 1e-5, 1e-5
    )


def test_interpolate():
    x = np.float32([[[0, 4, 12]]])
    equal(cw.nn.interpolate(x, 7), [[[0, 0, 0, 4, 4, 12, 12]]])
    close(cw.nn.interpolate(x, scale_factor=2, mode="linear"), [[[0, 1, 3, 6, 10, 12]]])
    close(cw.nn.interpolate(x, 5, mode="linear", align_corners=True), [[[0, 2, 4, 8, 12]]])


@pytest.mark.models
@pytest.mark.parametrize("mode", cw.nn.resizing.MODES)
def test_interpolate_as_pytorch_does(mode):
    import torch

    x = normal(2, 3, *(7, 10, 5)[: cw.nn.resizing.MODES[mode] or 2])
    # Where a size stays or doubles, some of PyTorch's "nearest" kernels ignore the factor, and some do not.
    factors = (0.5, 1.7, 2) if mode == "nearest" else (0.5, 1.05, 1.7, 2, 2.05)
    targets = [{"size": n} for n in (1, 7, 13, 82)] + [{"scale_factor": f} for f in factors]
    for target in targets:
        for corners in (False, True) if cw.nn.resizing.MODES[mode] else (None,):
            options = target | {"mode": mode, "align_corners": corners}
            expected = torch.nn.functional.interpolate(torch.from_numpy(x), **options)
            close(cw.nn.interpolate(x, **options), expected, 1e-5, 1e-5, err_msg=str(options))
