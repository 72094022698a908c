"""Tuning and timing a whole model."""

from itertools import islice

import pytest
from tiny import IDS, Tiny, assert_logits

import cera_wgpu as cw
from cera_wgpu.cli import main
from cera_wgpu.planning.attention_space import AttentionSpace
from cera_wgpu.planning.matmul_space import MatmulSpace
from cera_wgpu.tuning import climb, timing


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("CERA_WGPU_CACHE", str(tmp_path))
    monkeypatch.setattr("cera_wgpu.tuning.workload.MOST_COPIES", 2)
    monkeypatch.setattr(timing, "STEADY", 0)
    return Tiny().gguf(tmp_path / "model.gguf")


@pytest.mark.slow
def test_a_tuned_model_is_still_right(path, device, monkeypatch):
    """Each matmul and attention takes the last of two candidates, whatever their times."""
    seeds, neighbours = MatmulSpace.seeds, AttentionSpace.neighbours

    def one_neighbour(space, _, routes):
        return list(neighbours(space, next(space.seeds()), routes))[-1:]

    monkeypatch.setattr(MatmulSpace, "seeds", lambda space: islice(seeds(space), 2))
    monkeypatch.setattr(MatmulSpace, "neighbours", lambda *args: [])
    monkeypatch.setattr(AttentionSpace, "neighbours", one_neighbour)
    monkeypatch.setattr(climb, "beats", lambda *args, **kwargs: True)
    monkeypatch.setattr(timing.Contender, "sample", lambda contender: 1.0)
    model = cw.llm.load(path, precision="exact", device=cw.Device(route=device.route))
    before = model.generate(IDS, max_tokens=4, temperature=0)
    report = model.tune(seconds=600, progress=False)
    assert {"attention" in result.product for result in report if result.winner} == {False, True}
    assert not any(result.excluded for result in report)
    assert {"M<=1 " in result.product for result in report} == {False, True}
    assert_logits(model.logits(IDS), Tiny().logits(IDS))
    assert model.generate(IDS, max_tokens=4, temperature=0) == before


def test_the_commands(path, device, capsys):
    options = ["--route", device.route]
    assert not main(["tune", str(path), "--seconds", "0.01", *options])
    assert "not reached in the time given" in capsys.readouterr().out
    assert not main(["bench", "--model", str(path), "-p", "8", "-n", "4", "-r", "2", *options])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[0] for row in rows] == ["pp8", "tg4"] and all(float(row[1]) > 0 for row in rows)
