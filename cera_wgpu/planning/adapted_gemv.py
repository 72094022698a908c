"""The plan of one token's matmuls whose own workgroups apply its LoRA adapter."""

from collections.abc import Sequence
from dataclasses import replace

from cera_wgpu.kernels.few_row import FewRow
from cera_wgpu.kernels.low_rank import AdaptedGemv
from cera_wgpu.kernels.operands import LowRank
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.views import View
from cera_wgpu.runtime.program import Launch

POLLS = {"NVIDIA": 4096}
"""For the GPU families that are known to start workgroups in order: how often one looks for another's sum."""


def adapted(
    plan: Builder, gemvs: Sequence[Launch], count: int, low_rank: LowRank, views: dict[str, View]
) -> list[Launch] | None:
    """Returns the launches with the adapter, or None unless they are `count` plain gemvs.

    `views` has `a`, `expansion`, `adapters`, and a `mailbox` with each launch's ranks.
    """
    rank, first, launches = sum(low_rank.ranks), 0, []
    slots = {name: view.slot for name, view in views.items()}
    for index, gemv in enumerate(gemvs):
        plain = gemv.shader
        if not isinstance(plain, FewRow) or not isinstance(gemv.groups, int):
            return None
        kernel = AdaptedGemv(**vars(plain), low_rank=low_rank)
        if not kernel.fits(plan.device):
            return None
        parameters = {
            **gemv.parameters,
            "polls": POLLS[plan.device.family],
            "eight": 8,  # which keeps a compiler from unrolling what seldom runs
            "first_token": views["adapters"].base,
            "mailbox_base": views["mailbox"].base + index * rank,
            "outputs": views["expansion"].shape[1],
            "first_output": first,
        }
        groups, bound = gemv.groups + rank, {**gemv.slots, **slots}
        launches.append(replace(gemv, shader=kernel, groups=groups, parameters=parameters, slots=bound))
        first += int(gemv.parameters["n"])
    return launches if len(launches) == count else None
