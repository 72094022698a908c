"""The tuner's workloads and candidates for attention."""

import pytest

from cera_wgpu.kernels.attention import AttentionForm
from cera_wgpu.kernels.cache import Heads, Preparation
from cera_wgpu.planning import attention_space, stored
from cera_wgpu.planning.attention_defaults import SETTINGS, AttentionProblem
from cera_wgpu.runtime.capabilities import Capabilities, MatrixUnits
from cera_wgpu.tuning import attention_candidates
from cera_wgpu.tuning.attention_workload import attention_workload


def test_a_workload_of_several_sequences_agrees_with_the_default_kernel(device, monkeypatch):
    monkeypatch.setattr("cera_wgpu.tuning.workload.MOST_COPIES", 2)
    form = AttentionForm(Heads(16, "f32"), "paged", softcap=True, sinks=True)
    problem = AttentionProblem(form, 3, 0, 2, 1, 100, False, Preparation(True, "halves", 8))
    assert attention_workload(problem, device).excess() <= 1


@pytest.mark.parametrize("chunks", [0, 1])
def test_every_candidate_on_a_gpu_can_be_stored(chunks):
    gpu = Capabilities(
        subgroups=True, matrix=MatrixUnits(16, 16, 16, 32), threads=1024, workgroup_bytes=48 << 10
    )
    problem = AttentionProblem(
        AttentionForm(Heads(128, "f16"), "paged"), 512 if chunks else 1, chunks, 32, 8, 8192, True
    )
    seeds = list(attention_candidates.seeds(problem, gpu))
    near = [
        other for seed in seeds for other in attention_candidates.neighbours(seed, problem, gpu, ["dawn"])
    ]
    assert len({other.kernel for other in near}) > len(seeds)
    for choice in seeds + near:
        kind, settings = type(choice.kernel), stored.settings_of(choice)
        assert all(value in SETTINGS[kind][name] for name, value in settings.items())
        assert attention_space.build(kind, settings, problem, gpu) == choice.kernel
