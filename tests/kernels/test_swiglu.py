import numpy as np
import pytest
from support import ACTIVATIONS, DTYPES, PRECISIONS, VARIANTS, forced, normal, rows_for, weights

import cera_wgpu as cw
from cera_wgpu.tuning.reference import BOUNDS, row_error

BODIES = {"gemv", "few_row", "tiled", "matrix"}


def check(gate_type, up_type, m, precision):
    """Gives the number of matmul dispatches."""
    (gate, g), (up, u) = weights(gate_type, 200, 512), weights(up_type, 200, 512, seed=1)
    x = normal(m, 512) / np.float32(g.std() * 512**0.5)
    y = cw.swiglu(x, gate, up, precision=precision)
    assert row_error(y.numpy(), ACTIVATIONS["silu"](x @ g.T) * (x @ u.T)) <= 3 * BOUNDS[precision]
    return sum(
        dispatch.variant in BODIES for dispatch in cw.explain(cw.swiglu, x, gate, up, precision=precision)
    )


@pytest.mark.parametrize("variant", [*VARIANTS, "gemv-split", "tiled-split-double"])
@pytest.mark.parametrize("dtype", ["f16", "q4_0"])
def test_every_body_takes_one_dispatch(dtype, variant):
    with forced(variant) as precision:
        assert check(dtype, dtype, *rows_for(variant, 19), precision) == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_format(dtype):
    check(dtype, dtype, 1, "fast")


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("m", [2, 20])
@pytest.mark.parametrize("types", [("q4_k", "iq4_nl"), ("f16", "q8_0")])
def test_gate_and_up_of_different_formats(types, m, precision):
    check(*types, m, precision)


def test_huge_gates_give_finite_results():
    y = cw.swiglu([[1.0]], [[1e30], [-1e30], [1000], [-1000]], [[1e-10], [1e30], [2], [2]])
    np.testing.assert_allclose(y, [[1e20, 0, 2000, 0]], rtol=1e-6, atol=1e-20)
