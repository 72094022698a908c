import numpy as np
import pytest
from attending import BOUNDS, KERNELS, attention_on, reference
from support import normal

import cera_wgpu as cw
from cera_wgpu.nn.sdpa import scaled_dot_product_attention as sdpa
from cera_wgpu.tuning.reference import row_error

Q, K, V = normal(2, 6, 21, 20), normal(2, 2, 75, 20, seed=1), normal(2, 2, 75, 12, seed=2)


@pytest.fixture(params=KERNELS)
def precision(request, device):
    if request.param == "matrix" and not device.profile.matrix:
        pytest.skip("needs matrix units")
    with attention_on(request.param) as precision:
        yield precision


def check(y, expected, precision="exact"):
    assert (y.shape, y.dtype) == (expected.shape, "f32")
    assert row_error(y.numpy(), expected) <= BOUNDS[precision]


def test_no_mask_and_causal(precision):
    check(sdpa(Q, K, V, scale=0.3, precision=precision), reference(Q, K, V, scale=0.3), precision)
    for keys in 75, 9:
        k, v = K[:, :, :keys], V[:, :, :keys]
        expected = reference(Q, k, v, np.tri(21, keys, dtype=bool))
        check(sdpa(Q, k, v, is_causal=True, precision=precision), expected, precision)


def test_masked_nan_stays_out_and_a_row_without_keys_is_zero(precision):
    keep = normal(2, 1, 21, 75) > -0.5
    keep[0, :, :, 40:] = keep[1, :, :, :35] = keep[:, :, 3] = keep[:, :, :, 37] = False
    k, v = K.copy(), V.copy()
    k[0, :, 50:] = v[0, :, 40:] = v[:, :, 37] = np.nan
    v[1, :, :35] = np.inf
    check(sdpa(Q, k, v, keep, precision=precision), reference(Q, K, V, keep), precision)


def test_a_mask_is_read_the_right_way_round():
    keep = normal(2, 1, 21, 75) > -0.5
    expected, compiled = reference(Q, K, V, keep), cw.compile(sdpa)
    both = cw.compile(lambda a, b: sdpa(Q, K, V, cw.minimum(a, b)))
    check(both(keep, np.ones(75, bool)), expected)
    masks = [keep, keep * 2, (1 - keep) * -10000, cw.minimum(keep, keep), cw.concat([keep[:1], keep[1:]])]
    for mask in *masks, cw.where(keep, 0, -10000), cw.where(keep, 1, 0):
        check(sdpa(Q, K, V, mask), expected)
        check(compiled(Q, K, V, mask), expected)
    check(sdpa(Q, K, V, np.zeros(75, int)), reference(Q, K, V))  # as for a batch with no padding
    assert not sdpa(Q, K, V, np.zeros(75, bool)).numpy().any()


def test_a_float_mask_is_added(precision):
    added = 3 * normal(6, 1, 75)
    added[:, :, 70:], added[:, :, :2] = -np.inf, np.finfo(np.float32).min
    check(sdpa(Q, K, V, added, precision=precision), reference(Q, K, V, added=added), precision)


def test_late_large_scores_and_extreme_sizes(precision):
    k = K.copy()
    for key, row in (40, 0), (70, 0), (74, 1):  # each far above all that the row has seen
        k[:, :, key] = Q[:, ::3, row] * key / 8
    check(sdpa(Q, k, V, precision=precision), reference(Q, k, V), precision)
    for big in 1e12, 1e-12, 1e30, 1e-30:
        check(sdpa(Q / big, K * big, V * big, precision=precision), reference(Q, K, V * big), precision)


def test_a_huge_key_or_value_spoils_no_query_that_does_not_see_it(precision):
    keep = normal(2, 1, 21, 75) > -0.5
    keep[..., 10] = keep[:, :, 3] = False
    k, v = K.copy(), V.copy()
    k[0, :, 10] = v[1, :, 10] = 1e30
    check(sdpa(Q, k, v, keep, precision=precision), reference(Q, K, V, keep), precision)
    expected = reference(Q, K, v, np.tri(21, 75, dtype=bool))
    check(sdpa(Q, K, v, is_causal=True, precision=precision), expected, precision)


def test_a_nan_that_is_seen_shows(precision):
    v = V.copy()
    v[0, 0, 10, 3] = np.nan
    y = sdpa(Q, K, v, is_causal=True, precision=precision).numpy()
    assert np.isnan(y[0, :3, 10:, 3]).all()
    assert np.isfinite(y[0, :, :10]).all() and np.isfinite(y[1]).all()


def test_views_broadcasting_and_compile():
    q, k = cw.array(Q.swapaxes(1, 2)).transpose(0, 2, 1, 3)[:, :, 1:], cw.array(K)[1, :, ::-1]
    keep = np.arange(75) % 3
    expected = reference(Q[:, :, 1:], K[1, :, ::-1], V[:1], keep != 0)
    check(cw.compile(sdpa)(q, k, V[:1], keep), expected)
    check(sdpa(Q[0, 0], K[0, 0], V[0, 0]), reference(Q[0, :1], K[0, :1], V[0, :1])[0])


def test_past_one_binding(open_device):
    q, k, v = (cw.array(a, device=open_device(max_storage_buffer_binding_size=16384)) for a in (Q, K, V))
    check(sdpa(q, k, v), reference(Q, K, V))


def test_empty_axes():
    assert sdpa(Q[:, :, :0], K, V).shape == (2, 6, 0, 12)
    np.testing.assert_array_equal(sdpa(Q, K[:, :, :0], V[:, :, :0]), np.zeros((2, 6, 21, 12)))


@pytest.mark.parametrize(
    ("operands", "options", "error"),
    [
        ((Q, K[..., :3], V), {}, cw.ShapeError),
        ((Q, K, V[:, :, :3]), {}, cw.ShapeError),
        ((Q[:, :5], K, V), {}, cw.ShapeError),
        ((Q, K, V, np.ones((21, 74))), {}, cw.ShapeError),
        ((Q, K, V, np.ones((3, 2, 6, 21, 75))), {}, cw.ShapeError),
        ((Q, K, V, np.ones(75)), {"is_causal": True}, cw.FormatError),
        ((Q, K, V), {"scale": np.nan}, cw.FormatError),
        ((np.ones((1, 600)),) * 3, {}, cw.LimitError),
    ],
)
def test_bad_arguments(operands, options, error):
    with pytest.raises(error):
        sdpa(*operands, **options)
