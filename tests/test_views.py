"""Indexing and transposing, and views as the operands of every operation."""

import pickle
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices
from support import DATA, QUANTIZED, assert_product, convolved, normal, normed, weights

import cera_wgpu as cw
from cera_wgpu.formats import indexing
from cera_wgpu.formats.indexing import viewed
from cera_wgpu.formats.storage import lay_out
from cera_wgpu.formats.table import F32, lookup
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.elementwise import copied
from cera_wgpu.planning.views import View, pieces

equal = np.testing.assert_array_equal


@pytest.fixture(scope="module")
def small(open_device):
    return open_device(max_storage_buffer_binding_size=4112, max_compute_workgroups_per_dimension=11)


def integers(*shape):
    return np.round(3 * normal(*shape))


@settings(max_examples=150)
@given(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6), st.data())
def test_layouts_follow_numpy_and_are_cut_to_their_shards(shape, data):
    stored = np.arange(np.prod(shape, dtype=int))
    a, layout = stored.reshape(shape), lay_out(F32, shape, 4 * 19)
    for _ in range(2):
        axes = tuple(data.draw(st.permutations(range(a.ndim))))
        key = data.draw(basic_indices(a.transpose(axes).shape, allow_newaxis=True))
        a, layout = np.asarray(a.transpose(axes)[key]), indexing.indexed(layout.permuted(axes), key)
    equal(viewed(stored, layout), a, strict=True)
    for sizes in a.shape[::-1], (a.size,), (1, *a.shape[:-2], np.prod(a.shape[-2:], dtype=int)):
        if reshaped := indexing.reshaped(layout, sizes):
            equal(viewed(stored, reshaped), a.reshape(sizes), strict=True)
        else:
            assert not np.shares_memory(a, a.reshape(sizes))
    view = View(layout, tuple(range(len(layout.bounds) - 1)), layout.shape, layout.strides, layout.offset)
    seen = []
    for piece in (piece["a"] for piece in pieces({"a": view})):
        places = viewed(stored, layout.strided(piece.shape, piece.strides, piece.offset)).ravel().tolist()
        assert all(layout.bounds[piece.slot] <= place < layout.bounds[piece.slot + 1] for place in places)
        seen += places
    assert sorted(seen) == sorted(a.ravel())


KEYS = [np.s_[1], np.s_[:, 3:14:2], np.s_[::-1, :, ::-3], np.s_[2, -1, 5], np.s_[1:, None, 7, 1:], np.s_[3:1]]


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "i32"])
def test_a_view_leaves_the_device_as_what_it_shows(small, dtype):
    a = integers(5, 21, 23)
    t = cw.array(a, dtype, device=small)
    for key in KEYS:
        equal(t[key], a[key])
        assert t[key].to_blocks() == cw.array(a[key], dtype).to_blocks()
        equal(t[key].T.reshape(-1), a[key].T.reshape(-1))
        equal(cw.array(t[key], device=cw.default_device()), a[key])
        equal(pickle.loads(pickle.dumps(t[key])), a[key])
    assert len(pickle.dumps(t[2, 3, :4])) < 200


def test_indexing_launches_nothing_and_iterates():
    a = integers(3, 4, 6)
    t = cw.array(a)
    assert not cw.explain(lambda: t[1:, ::-1, :4].transpose(1, 0, 2).reshape(4, 2, 2, 2))
    assert (len(t), t.ndim, t.size, t[1].nbytes) == (3, 3, 72, 96)
    equal([row.numpy() for row in t.transpose((-1, 0, 1))], a.transpose(2, 0, 1))


@pytest.mark.parametrize("dtype", QUANTIZED)
def test_quantized_rows_are_copied_bit_for_bit(dtype):
    rows = np.random.default_rng(0).integers(0, 256, (19, lookup(dtype).nbytes((512,))), np.uint8)
    w = cw.from_blocks(rows, dtype, (19, 512))
    for key in np.s_[3:14], np.s_[::-2]:
        assert w[key].to_blocks() == rows[key].tobytes()


@pytest.mark.parametrize("dtype", ["q4_0", "iq4_nl"])
def test_quantized_views_in_shards(small, dtype):
    w, values = weights(dtype, 3, 50, 96, device=small)
    for key in np.s_[1], np.s_[:, 5:42:3], np.s_[::-1, ::-7], np.s_[2, 9], np.s_[1, 3, :, None], np.s_[:0]:
        equal(w[key], values[key])
        equal(pickle.loads(pickle.dumps(w[key].T)), values[key].T)
    equal(w.T[:, 3:9, 1], values.T[:, 3:9, 1])
    equal(w[:, 1::2].transpose(1, 0, 2).reshape(-1, 96), values[:, 1::2].transpose(1, 0, 2).reshape(-1, 96))
    equal(cw.take(w[2, ::-3], [16, 0, 5]), values[2, ::-3][[16, 0, 5]])
    assert len(pickle.dumps(w[1, 7])) < 200


@pytest.mark.parametrize(("dtype", "m", "precision"), [("f32", 1, "exact"), ("q4_0", 1, "fast")])
def test_linear_reads_views_in_place(device, small, dtype, m, precision):
    for where in device, small:
        (w, values), a = weights(dtype, 50, 256, device=where), normal(2 * m + 1, 300)
        x = cw.array(a, device=where)
        for rows, columns in (np.s_[3:44], np.s_[1 : m + 1, 4:260]), (np.s_[::-3], np.s_[:0:-2, 7:263]):
            y = cw.linear(x[columns], w[rows], precision=precision)
            assert_product(y, a[columns], values[rows], precision)
            if where is device:
                steps = cw.explain(cw.linear, x[columns], w[rows], precision=precision)
                kernels = {step.variant for step in steps}
                assert not kernels & {"copy", "copy_plane", "convert"}


def test_views_as_the_other_operands(small):
    a = integers(40, 60)
    t = cw.array(a, device=small)
    y = cw.linear(t[1:4, ::-2], t[5:12, 1:31], t[9, 3:10], residual=t[20:27, 2:5].T)
    equal(y, a[1:4, ::-2] @ a[5:12, 1:31].T + a[9, 3:10] + a[20:27, 2:5].T)
    equal(t[::-1, 5] @ t[:, 1:9], a[::-1, 5] @ a[:, 1:9])
    equal(t[1:, ::-1] * t[:-1, 7, None], a[1:, ::-1] * a[:-1, 7, None])
    indices = cw.array([9, 1, 30, 2, 0], device=small)
    equal(cw.take(t[3:, 1:42], indices[1:]), a[3:, 1:42][[1, 30, 2, 0]])
    equal(cw.nn.argmax(t[15:]), a[15:].argmax(-1))
    np.testing.assert_allclose(cw.nn.rms_norm(t[3:], t[1]), normed(a[3:], a[1]), rtol=1e-5)
    np.testing.assert_allclose(cw.nn.rms_norm(t[:, 1], t[:, 2]), normed(a[:, 1], a[:, 2]), rtol=1e-5)
    x, w = (
        (v[4:].reshape(3, 2, 18, 20)[1:] for v in (t, a)),
        (v[1, :54].reshape(3, 2, 3, 3) for v in (t, a)),
    )
    y = cw.conv2d(next(x), next(w), t[2:8:2, 1])
    equal(y, convolved(next(x), next(w), a[2:8:2, 1]))


def test_a_kernel_of_your_own_gets_the_view(small):
    first_values = cw.Kernel(
        """
        {% from "lib/readers.wgsl" import readers %}
        {{ readers(32, w=dtypes[0]) }}
        var<storage, read_write> out: array<f32>;

        @compute @workgroup_size(32)
        fn main(@builtin(local_invocation_index) thread: u32) {
            start_readers(thread);
            if thread < p.w_rows { out[thread] = w_run(thread, 0u)[0].x; }
        }
        """,
        checked=small.route != "dawn",
    )
    for dtype in "f32", "iq4_nl":
        w, values = weights(dtype, 300, 32, device=small)
        for key in np.s_[:5], np.s_[3:8], np.s_[::-60]:
            equal(first_values(w[key], shape=5, grid=1), values[key][:, 0])


def test_one_recording_serves_a_view_wherever_it_lies(small):
    a, (w, values), calls = integers(40, 32), weights("q4_0", 300, 32, device=small), []
    t = cw.array(a, device=small)

    @cw.compile
    def fn(x, rows):
        calls.append(x.shape)
        return (x + x)[1:, ::-2], rows[:, 1], t[3]

    keys = np.s_[:3], np.s_[30:33], np.s_[::-15]
    results = [fn(t[key], w[100:][key][:3].T) for key in keys]
    assert len(calls) == 1
    for key, (doubled, row, constant) in zip(keys, results):
        equal(doubled, 2 * a[key][1:, ::-2])
        equal(row, values[100:][key][1])
        equal(constant, a[3])
        assert doubled.layout.whole


def test_a_planner_can_give_several_results():
    first, second = launch(lambda plan, x: (copied(plan, x), x.slice(0, 1, 3)), (np.arange(4.0),))
    equal(first, [0, 1, 2, 3])
    equal(second, [1, 2])


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda w: w[3], IndexError, "index 3 .* axis 0, of size 3"),
        (lambda w: w[0, :, 0], IndexError, r"3 indices .* \(3, 32\)"),
        (lambda w: w[..., ...], IndexError, "only one"),
        (lambda w: w[::0], cw.ShapeError, "step"),
        (lambda w: w[:, :16], cw.FormatError, "along its blocks"),
        (lambda w: w.T[0], cw.FormatError, "along its blocks"),
        (lambda w: w[[0, 1]], cw.FormatError, r"\[0, 1\]; take"),
        (lambda w: w[True], cw.FormatError, "True"),
        (lambda w: w[:1.5], cw.FormatError, "1.5"),
        (lambda w: w.transpose(0), cw.ShapeError, "each axis"),
        (lambda w: w.transpose(0, -2), cw.ShapeError, "repeated"),
        (lambda w: w.transpose(0, 2), cw.ShapeError, "axis 2"),
    ],
)
def test_a_wrong_index_is_named(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call(weights("q4_0", 3, 32)[0])
    assert isinstance(caught.value, cw.Error)


def test_pickles_of_the_first_release_load():
    stored = pickle.loads((DATA / "released_tensors.pickle").read_bytes())
    assert len(stored) == 7
    for tensor, dtype, values in stored.values():
        assert (tensor.dtype, tensor.numpy().tolist()) == (dtype, values)


def test_windows_that_start_before_the_storage_of_a_flipped_image():
    image = integers(32, 4, 6)
    flipped, copy = cw.array(image)[:, ::-1, ::-1], image[:, ::-1, ::-1]
    w = cw.quantize(integers(3, 32), "q8_0")
    for op in (
        partial(cw.nn.max_pool2d, kernel_size=2, stride=1, padding=1),
        partial(cw.conv2d, weight=w, padding=2, kernel_size=1),
    ):
        equal(op(flipped), op(copy))
        assert len(cw.explain(op, flipped)) == len(cw.explain(op, copy))


@pytest.mark.parametrize("rows", [slice(3), slice(168, 174)], ids=["first", "straddling"])
def test_a_few_tokens_of_a_tensor_that_exceeds_a_binding(open_device, rows):
    device = open_device(max_storage_buffer_binding_size=8192)
    x = normal(400, 6, 2)
    view, copy = cw.array(x, device=device)[rows], x[rows]
    rope, cache = cw.nn.Rope(2, device=device), cw.nn.KVCache(1, 2, 8, device=device)
    equal(rope(view), rope(copy))
    equal(cw.nn.attention(cache, view), cw.nn.attention(cache, copy))


def test_argmax_of_integers():
    equal(cw.nn.argmax(cw.array([[2**30, 2**30 + 1, 2**30 + 1], [-2, -3, -2]])), [1, 0])
    assert int(cw.nn.argmax(cw.array([-1.0, 2.0, 3.0]) > 0)) == 1
