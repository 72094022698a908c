"""Fitting default kernels to a GPU's registers, and giving them a subgroup size. Nothing is launched."""

from dataclasses import replace

import pytest
from absent import GPUS, H100, gpu

from cera_wgpu.formats.table import F32, lookup
from cera_wgpu.kernels.attention import AttentionForm, MatrixAttention, TiledAttention
from cera_wgpu.kernels.cache import Heads
from cera_wgpu.kernels.operands import Form, Operand
from cera_wgpu.planning import attention_defaults, defaults, stored
from cera_wgpu.planning.attention_defaults import AttentionProblem
from cera_wgpu.planning.problem import Problem
from cera_wgpu.runtime import probes
from cera_wgpu.runtime.capabilities import DeviceProfile
from cera_wgpu.runtime.families import FAMILIES, family_of
from cera_wgpu.runtime.source import with_subgroup_size


def matmul(m, fast=True):
    return Problem(
        Form(Operand("aligned", F32), (Operand("blocks", lookup("q6_k")),)), m, 14336, 4096, 1, fast
    )


def attention(tokens, size):
    form = AttentionForm(Heads(size, "f16"), "paged")
    return AttentionProblem(form, tokens, int(tokens > 8), 32, 8, 4096, True)


@pytest.mark.parametrize(
    ("adapter", "smallest_subgroup", "family"),
    [
        ("NVIDIA GeForce RTX 4060", 32, "NVIDIA"),
        ("NVIDIA GeForce RTX 4060 (NVK AD107)", 32, "NVIDIA on NVK"),
        ("AMD Radeon RX 580", 64, "AMD GCN"),
        ("AMD Radeon 780M", 32, "AMD RDNA"),
        ("Intel(R) Arc(TM) 140V GPU", 16, "Intel Xe2"),
        ("Intel(R) UHD Graphics 630", 0, "Intel Xe"),
        ("Mali-G78", 16, "unknown"),
    ],
)
def test_a_name_and_a_subgroup_size_tell_the_family(adapter, smallest_subgroup, family):
    assert family_of(adapter, smallest_subgroup).family == family


@pytest.mark.parametrize("sizes", [sizes for _, sizes in FAMILIES if sizes.registers], ids=lambda s: s.family)
def test_defaults_are_within_the_budget_and_the_tuner_can_store_them(sizes):
    profile = replace(H100, **vars(sizes))
    problems = [matmul(m, fast) for m in (1, 8, 64, 2048) for fast in (False, True)]
    problems += [attention(tokens, size) for tokens in (1, 8, 2048) for size in (64, 128, 256)]
    for problem in problems:
        space = stored.space_of(problem, profile)
        kernel = (choice := next(space.seeds())).kernel
        assert 0 < kernel.registers + sizes.fragment_registers * kernel.fragments <= sizes.registers
        settings = stored.settings_of(choice)
        assert all(value in space.settings[type(kernel)][name] for name, value in settings.items())
        assert space.build(type(kernel), settings) == kernel


def test_a_tile_keeps_its_outputs_and_gets_more_threads():
    intel = gpu("Intel")
    roomy, fitted = (defaults.choose(matmul(2048), replace(intel, registers=n)).kernel for n in (None, 120))
    assert fitted.tile[:2] == roomy.tile[:2] and fitted.threads > roomy.threads


def test_tiles_take_over_where_matrix_attention_cannot_fit():
    kinds = [
        type(next(attention_defaults.choices(attention(2048, 128), GPUS[n])).kernel)
        for n in ("Radeon", "Arc")
    ]
    assert kinds == [MatrixAttention, TiledAttention]


@pytest.mark.parametrize(
    ("name", "sizes", "features", "wanted", "threads"),
    [
        ("Intel", (8, 32), {"subgroup-size-control"}, 8, 512),
        ("Intel", (8, 32), set(), None, 512),
        ("AMD", (32, 64), {"subgroup-size-control"}, 64, 1024),
        ("NVIDIA", (32, 32), {"subgroup-size-control"}, None, 1024),
    ],
)
def test_the_subgroup_size_and_the_threads_that_it_allows(name, sizes, features, wanted, threads):
    facts = {"smallest_subgroup": sizes[0], "largest_subgroup": sizes[1], "most_subgroups": 64}
    profile = probes._sized(DeviceProfile(threads=1024), name, facts, features)
    assert (profile.subgroup_size, profile.threads) == (wanted, threads)


def test_only_a_built_in_kernel_of_whole_subgroups_asks_for_a_size():
    source = defaults.choose(matmul(1), H100).kernel.source()
    assert "@subgroup_size(16)" in with_subgroup_size(source, 16).code
    assert with_subgroup_size(source, 4096) == source
    assert with_subgroup_size(own := replace(source, own=True), 16) == own
