"""Placement, on sizes alone."""

from math import inf

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cera_wgpu as cw
from cera_wgpu.llm.loading.placement import Budget, Needs, Part, Weight
from cera_wgpu.llm.loading.sizes import parsed

SCRATCH = 500


def layer(index, dense, expert, experts, token):
    weights = [Weight(f"{index}.{i}", size, "matrix") for i, size in enumerate(dense)]
    weights += [Weight(f"{index}.experts", expert * experts, "experts")] * bool(experts)
    return Part(tuple(weights), lambda context: 10 + token * context // 256, experts)


def needs_of(layers):
    ends = Part((Weight("embedding", 3000, "table"), Weight("head", 3000, "matrix")), lambda _: 10)
    return Needs([ends, *(layer(i, *sizes) for i, sizes in enumerate(layers))], lambda *_: SCRATCH)


sizes = st.integers(1, 2000)
layers = st.lists(
    st.tuples(st.lists(sizes, min_size=1, max_size=3), sizes, st.sampled_from([0, 4, 8]), st.integers(0, 20)),
    min_size=3,
    max_size=6,
)
budgets = st.lists(
    st.builds(Budget, st.integers(1, 60000), st.sampled_from([0, 10000, inf])), min_size=1, max_size=3
)


@settings(max_examples=150)
@given(layers, budgets, st.integers(1, 40000))
def test_a_placement_adds_up_and_moves_only_what_it_must(layers, budgets, context):
    needs = needs_of(layers)
    shares = needs.place(budgets, context).shares
    assert [index for share in shares for index in share.parts] == list(range(len(needs.parts)))
    for share, budget in zip(shares, budgets, strict=True):
        parts = [needs.parts[index] for index in share.parts]
        weights = [weight for part in parts for weight in part.weights]
        moved = [weight for weight in weights if weight.name in share.on_host]
        fixed = SCRATCH + sum(part.fixed(context) for part in parts)
        slots = {
            i: (n, needs.parts[i].expert_bytes // needs.parts[i].experts) for i, n in share.slots.items()
        }
        whole = fixed + sum(weight.nbytes for weight in weights)
        assert parts and share.host_bytes == sum(weight.nbytes for weight in moved)
        assert share.device_bytes == whole - share.host_bytes + sum(n * size for n, size in slots.values())
        assert bool(moved) == (whole > budget.device and budget.host > 0)
        if budget.host == inf:
            assert share.fits(budget) == (fixed <= budget.device)
        if share.fits(budget):
            spare = budget.device - share.device_bytes
            others = [weight for weight in moved if weight.kind != "experts"]
            assert all(weight.nbytes > spare + share.cached_bytes for weight in others)
            assert not others or all(weight in moved for weight in weights if weight.kind == "experts")
            assert all(size > spare or n == needs.parts[i].experts - 1 for i, (n, size) in slots.items())


@settings(max_examples=50)
@given(layers, st.integers(20000, 100000), st.integers(1, 131072))
def test_the_default_context_shrinks_before_any_weight_moves(layers, memory, trained):
    needs, budgets = needs_of(layers), [Budget(memory, inf)]
    context = needs.default_context(budgets, trained)
    assert min(trained, 8192) <= context <= trained
    assert context <= 8192 or not needs.place(budgets, context).shares[0].on_host
    assert context == trained or needs.place(budgets, min(context + 256, trained)).shares[0].on_host


def test_layers_are_spread_by_each_device_s_memory():
    needs = needs_of([([3000], 0, 0, 0)] * 10)
    assert [len(share.parts) for share in needs.place([Budget(), Budget()], 1).shares] == [5, 6]
    assert [len(share.parts) for share in needs.place([Budget(60000), Budget(20000)], 1).shares] == [8, 3]


def test_where_the_host_is_short_the_first_layers_keep_their_experts():
    (share,) = needs_of([([10], 1000, 8, 0)] * 4).place([Budget(30000, 17000)], 1).shares
    assert (share.on_host, share.slots) == ({"2.experts", "3.experts"}, {4: 4, 3: 3})


def test_sizes_as_people_write_them():
    texts = "6GiB", " 6 gib ", "6G", "6144M", "6144.0 MiB", str(6 << 30), f"{6 << 30} B"
    assert {*map(parsed, texts), parsed(6 << 30), parsed(6.0 * 2**30)} == {6 << 30}
    assert (parsed("6GB"), parsed(".5 kB")) == (6 * 10**9, 500)
    for wrong in "", "lots", "6,5GiB", "-1", "0GiB", "6 GiBs", 0, -1, True, inf, float("nan"), [1]:
        with pytest.raises(cw.FormatError, match="memory must be a positive number of bytes"):
            parsed(wrong)
