"""The matrix tile that a large GPU gets for a prompt, on whatever matrix units this device has."""

from dataclasses import replace

import pytest
from absent import H100
from support import assert_product, normal, weights

import cera_wgpu as cw
from cera_wgpu.kernels.staged import Matrix
from cera_wgpu.ops.launch import forcing
from cera_wgpu.planning import defaults
from cera_wgpu.planning.problem import Choice


def test_the_default_for_512_rows_of_an_8b_model(device):
    if not device.profile.matrix:
        pytest.skip("needs matrix units")

    def as_for_a_prompt(problem, limits):
        kernel = defaults.choose(replace(problem, m=512, n=14336, k=4096), H100).kernel
        assert isinstance(kernel, Matrix) and min(kernel.tile[:2]) >= 128
        # With smaller fragments, more subgroups keep each one's count of them, which is what compiles slowly.
        more = 16 // limits.matrix.m
        groups = {"groups_m": kernel.groups_m * more, "groups_n": kernel.groups_n * more}
        return Choice(replace(kernel, units=limits.matrix, **groups))

    x, (w, values) = normal(150, 160), weights("q4_0", 141, 160)
    with forcing(as_for_a_prompt):
        assert_product(cw.linear(x, w, precision="fast"), x, values, "fast")
