"""The tuner on attention. Candidates really run, but their times are made up."""

import json
from dataclasses import replace

import numpy as np
import pytest
from absent import H100
from attending import reference
from support import normal

import cera_wgpu as cw
from cera_wgpu.kernels.attention import AttentionForm, Decode
from cera_wgpu.kernels.cache import Heads, Preparation
from cera_wgpu.planning import stored
from cera_wgpu.planning.attention_defaults import AttentionProblem
from cera_wgpu.planning.attention_space import SETTINGS, AttentionSpace
from cera_wgpu.runtime.capabilities import DeviceProfile
from cera_wgpu.tuning import timing
from cera_wgpu.tuning.attention_workload import attention_workload

QKV = normal(1, 4, 16)


@pytest.fixture
def fresh(tmp_path, monkeypatch, device):
    """A Device with an empty cache folder, on which the default's one rival has `width=32` and is faster."""

    def rival(space, choice, routes):
        return [replace(choice, kernel=replace(choice.kernel, width=32))]

    monkeypatch.setenv("CERA_WGPU_CACHE", str(tmp_path))
    monkeypatch.setattr("cera_wgpu.tuning.workload.MOST_COPIES", 2)
    monkeypatch.setattr(timing, "STEADY", 0)
    monkeypatch.setattr(
        timing.Contender, "sample", lambda self: 0.5 if self.choice.kernel.width == 32 else 1.0
    )
    monkeypatch.setattr(AttentionSpace, "neighbours", rival)
    seeds = AttentionSpace.seeds
    monkeypatch.setattr(AttentionSpace, "seeds", lambda *arguments: iter([next(seeds(*arguments))]))
    return cw.Device(route=device.route)


def attend(device):
    return cw.nn.attention(cw.nn.KVCache(1, 16, 100, dtype="f32", device=device), QKV)


def test_a_winner_is_stored_and_used_and_an_older_file_is_left_alone(fresh, tmp_path):
    older = tmp_path / "tuned" / "0123456789abcdef01234567.json"
    older.parent.mkdir()
    older.write_text('{"version": 1, "choices": {}}')
    before = str(cw.explain(attend, fresh))
    (result,) = cw.tune(attend, fresh, progress=False)
    assert result.product == "exact attention writing kv=f32 heads=2/1x16 tokens<=1 keys<=128"
    assert (result.default_seconds, result.seconds, result.excluded) == (1.0, 0.5, {})
    assert "width=32" in result.winner
    assert before != str(cw.explain(attend, fresh)) == str(cw.explain(attend, cw.Device(route=fresh.route)))
    q, k, v = np.split(QKV.swapaxes(0, 1), [2, 3])
    np.testing.assert_allclose(attend(fresh), reference(q, k, v).swapaxes(0, 1), rtol=1e-5)
    assert json.loads(stored.table(fresh).path.read_text())["version"] == 2
    assert older.read_text() == '{"version": 1, "choices": {}}'


def test_a_wrong_candidate_is_excluded_however_fast(fresh, monkeypatch):
    source = Decode.source

    def forgetful(kernel):
        right = source(kernel)
        assert "p.window" in right.code
        return replace(right, code=right.code.replace("p.window", "90u")) if kernel.width == 32 else right

    monkeypatch.setattr(Decode, "source", forgetful)
    (result,) = cw.tune(attend, fresh, progress=False)
    ((candidate, why),) = result.excluded.items()
    assert not result.winner and "width=32" in candidate and "wrong" in why


def test_a_workload_of_several_sequences_agrees_with_the_default_kernel(device, monkeypatch):
    monkeypatch.setattr("cera_wgpu.tuning.workload.MOST_COPIES", 2)
    form = AttentionForm(Heads(16, "f32"), "paged", sinks=True)
    problem = AttentionProblem(form, 3, 0, 2, 1, 100, False, Preparation(True, "halves", 8))
    assert attention_workload(problem, device).excess() <= 1


@pytest.mark.parametrize("chunks", [0, 1])
def test_every_candidate_on_a_gpu_can_be_stored(chunks):
    problem = AttentionProblem(
        AttentionForm(Heads(128, "f16"), "paged"), 512 if chunks else 1, chunks, 32, 8, 8192, True
    )
    seeds = list((space := AttentionSpace(problem, H100)).seeds())
    near = [other for seed in seeds for other in space.neighbours(seed, ["dawn"])]
    assert len({other.kernel for other in near}) > len(seeds)
    for choice in seeds + near:
        kind, settings = type(choice.kernel), stored.settings_of(choice)
        assert all(value in SETTINGS[kind][name] for name, value in settings.items())
        assert space.build(kind, settings) == choice.kernel


def test_no_candidate_takes_more_heads_than_share_a_kv_head():
    problem = AttentionProblem(AttentionForm(Heads(32, "f16"), "paged"), 1, 0, 4, 2, 512, True)
    space = AttentionSpace(problem, DeviceProfile(cpu=True))
    near = space.neighbours(next(space.seeds()), ["naga"])
    assert {choice.kernel.rows for choice in near} == {1, 2}
