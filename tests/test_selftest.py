"""`cera-wgpu selftest`: what it reaches, and what it reports."""

import random
import re
from dataclasses import dataclass, replace

import pytest
from absent import H100
from support import DTYPES, QUANTIZED

import cera_wgpu as cw
from cera_wgpu.cli import main
from cera_wgpu.formats.table import lookup
from cera_wgpu.kernels.staged import Tiled
from cera_wgpu.model_ops.sampling import encoded
from cera_wgpu.ops.launch import forcing
from cera_wgpu.planning import stored
from cera_wgpu.planning.problem import Choice
from cera_wgpu.selftest import speeds
from cera_wgpu.selftest.cases import _matmul, cases
from cera_wgpu.selftest.layers import LAYERS
from cera_wgpu.selftest.survey import RMS
from cera_wgpu.tuning.reference import random_blocks


def test_each_format_has_each_cell(device):
    assert len({(case.row, case.column) for case in cases(device, DTYPES, False)}) == 7 * len(DTYPES)


def test_whatever_planning_chooses_on_a_gpu_is_reached():
    gpu, rng = cw.Device(), random.Random(0)
    gpu.executor.profile = H100
    chosen = cases(gpu, QUANTIZED, False)
    reached = set().union(*(case.marks(False) for case in chosen))
    assert max(kernel.tile[:1] for case in chosen for kernel, _ in case.kernels) >= (128,)
    for _ in range(300):  # sizes off the survey's grid
        m, n, blocks = (round(2 ** rng.uniform(*powers)) for powers in ((0, 11), (6, 16), (0, 10)))
        case = _matmul(m, n, 32 * blocks, rng.choice(["fast", "exact"]), "q4_0").planned(gpu)
        assert case.kernels and case.marks(False) <= reached, case.label


def test_with_full_a_format_meets_every_kernel_itself(device):
    every = {mark for case in cases(device, QUANTIZED, False) for mark in case.marks(False)}
    assert {mark for case in cases(device, ["q4_0"], True) for mark in case.marks(False)} >= every


def test_its_q6_k_weights_have_subnormal_scales():
    scales = random_blocks(lookup("q6_k"), RMS)[0][:, 208:].copy().view("f2")
    assert (abs(scales) < 2.0**-14).mean() > 0.9


def test_it_passes(capsys):
    assert main(["selftest", "Q4_0", "conv2d", "argmax"]) == 0
    lines = capsys.readouterr().out.splitlines()
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")]
    assert [row[0] for row in table[2:]] == ["q4_0", "conv2d", "argmax"]
    assert all(0 < float(cell) <= 1e-5 for cell in table[2][1:4])
    passed, _, count, *_ = lines[-1].split()
    assert int(passed) == int(count) >= 11


@pytest.mark.slow
def test_the_layers_of_models_pass(capsys):
    assert main(["selftest", "latent", *LAYERS]) == 0
    passed, _, count, *_ = capsys.readouterr().out.splitlines()[-1].split()
    assert int(passed) == int(count) > len(LAYERS)


@pytest.mark.parametrize("draws", [False, True], ids=["always the argmax", "no filters"])
def test_it_finds_a_wrong_sampler(monkeypatch, capsys, draws):
    def without_a_stage(rows, count, logprobs):
        data, stages = encoded(rows, count, logprobs)
        return data, stages._replace(draws=draws, top_k=False, top_p=False)

    monkeypatch.setattr("cera_wgpu.selftest.layers.encoded", without_a_stage)
    assert main(["selftest", "sampling"]) == 1
    assert "FAILED sampling" in capsys.readouterr().out


def with_changed_kernel(old, new):
    @dataclass(frozen=True)
    class Changed(Tiled):
        def source(self):
            source = super().source()
            assert old in source.code
            return replace(source, code=source.code.replace(old, new))

    return forcing(lambda problem, _: Choice(Changed(problem.form, False, 16, 32, 16, 1, 2, 2, False)))


def test_it_finds_a_wrong_kernel_and_names_it(capsys):
    with with_changed_kernel("p.k", "(p.k - 32u)"):
        assert main(["selftest", "q8_0"]) == 1
    out = capsys.readouterr().out
    assert "FAILED q8_0, M=1 N=" in out
    assert "from tiled, tile 16x32x16" in out
    assert "1 of 7 checks passed" in out


def test_it_reports_a_kernel_that_fell_back(capsys, caplog):
    with with_changed_kernel("@compute", "@commute"):
        assert main(["selftest", "bf16"]) == 0
    assert "Warning: falling back toward the baseline kernel" in capsys.readouterr().out
    caplog.clear()


def test_a_report_has_the_profile_and_speeds_and_no_path(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("CERA_WGPU_CACHE", str(tmp_path))
    damaged = stored.table(cw.Device()).path  # whose warning names it
    damaged.parent.mkdir()
    damaged.write_text("{")
    monkeypatch.setattr(speeds, "SECONDS", 0)
    assert main(["selftest", "argmax", "--report", str(tmp_path / "report.md")]) == 0
    text = (tmp_path / "report.md").read_text()
    assert "core_registers=" in text and "checks passed" in text and str(tmp_path) not in text
    bandwidth = float(re.search(r"bandwidth: ([\d.]+) GB/s", text)[1])
    name, *_ = cells = [cell.strip() for cell in text.splitlines()[-1].split("|")[1:-1]]
    n, k = map(int, re.fullmatch(r"q4_k M=1 N=(\d+) K=(\d+)", name).groups())
    microseconds, rate, share = (float(cell.rstrip("%")) for cell in cells[1:4])
    assert rate == pytest.approx(n * k * 4.5 / 8 / microseconds / 1e3, rel=0.05, abs=0.01)
    assert share * bandwidth / 100 == pytest.approx(rate, rel=0.05, abs=0.01 * bandwidth + 0.02)
    caplog.clear()


def test_a_report_that_cannot_be_written_fails_before_the_checks(tmp_path, capsys):
    assert main(["selftest", "argmax", "--report", str(tmp_path / "missing" / "report.md")]) == 1
    out, err = capsys.readouterr()
    assert not out and "No such file or directory" in err and "report.md" in err
