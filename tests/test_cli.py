"""The command line: its options, how it ends, and `info` and `selftest`."""

import os
import subprocess
import sys
from dataclasses import dataclass, replace

import pytest
from support import DTYPES

import cera_wgpu as cw
from cera_wgpu.cli import info, main
from cera_wgpu.cli.selftest_cases import cases
from cera_wgpu.kernels.staged import Tiled
from cera_wgpu.ops.launch import forcing
from cera_wgpu.planning.problem import Choice

COMMAND = [sys.executable, "-m", "cera_wgpu"]


@pytest.mark.parametrize("command", ["info", "selftest", "bench", "tune", "run"])
def test_each_command_has_help_and_the_devices_options(command, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([command, "--help"])
    assert {"--adapter", "--backend", "--route"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("argv", [[], ["multiply"], ["info", "--route", "glsl"]], ids=str)
def test_wrong_usage(argv, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(argv)
    assert "usage:" in capsys.readouterr().err


def test_info(device):
    out = subprocess.check_output([*COMMAND, "info"], text=True)
    assert all(f"{i}: {adapter.name}, {adapter.backend}" in out for i, adapter in enumerate(cw.adapters()))
    assert f"Route     {device.route}:" in out
    assert ("is a CPU" in out) == (device.adapter.kind == "cpu")


@pytest.mark.parametrize("argv", [["--route", "naga", "info"], ["info", "--route", "naga"]], ids=str)
def test_an_option_counts_on_either_side_of_the_command(argv, capsys):
    assert main(argv) == 0
    assert "Route     naga:" in (out := capsys.readouterr().out)
    assert "it was asked for" in out


def test_an_adapter_by_index_or_by_name(device, capsys):
    listed = [(adapter.name, adapter.backend) for adapter in cw.adapters()]
    for adapter in str(listed.index((device.adapter.name, device.adapter.backend))), device.adapter.name:
        assert main(["info", "--adapter", adapter]) == 0
        assert f"Device    {device.adapter.name}" in capsys.readouterr().out


@pytest.mark.parametrize("listed", [True, False])
def test_info_mentions_the_dawn_extra_only_to_a_gpu_with_matrix_units(listed, monkeypatch):
    device = cw.Device(route="naga")
    device.adapter = replace(device.adapter, kind="discrete")
    features = {"cooperative-matrix"} if listed else set()
    monkeypatch.setattr(type(device._stream.device.adapter), "features", features)
    assert ["cera-wgpu[dawn]" in note for note in info._notes(device)] == [True] * listed


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["info", "--adapter", "abacus"], "no adapter matches adapter='abacus'"),
        (["selftest", "q9_9"], "no row 'q9_9'"),
        (["run", "absent.gguf", "-p", "Hello"], "absent.gguf"),
    ],
    ids=str,
)
def test_an_error_is_one_line(argv, words, capsys):
    assert main(argv) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("cera-wgpu: ")
    assert words in line


def test_ctrl_c_is_quiet(monkeypatch, capsys):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(info, "main", interrupt)
    assert main(["info"]) == 130
    assert capsys.readouterr() == ("", "")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no broken pipes")
def test_a_reader_that_has_gone_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        ended = subprocess.run([*COMMAND, "info"], stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert ended.returncode == 141
    assert "BrokenPipe" not in ended.stderr


def test_selftest_has_each_format_in_each_body_and_with_full_at_each_size():
    quick, full = ({(case.row, case.label) for case in cases(DTYPES, full)} for full in (False, True))
    assert {label for _, label in quick} == {label for _, label in full}
    assert len(full) == len(DTYPES) * len({label for _, label in full})
    assert len({(case.row, case.column) for case in cases(DTYPES, False)}) == 7 * len(DTYPES)


def test_selftest_passes(capsys):
    assert main(["selftest", "Q4_0", "attention", "conv2d", "argmax"]) == 0
    lines = capsys.readouterr().out.splitlines()
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")]
    assert [row[0] for row in table[2:]] == ["q4_0", "conv2d", "attention", "argmax"]
    assert all(0 < float(cell) <= 1e-5 for cell in table[2][1:4])
    assert lines[-1].startswith("15 of 15 checks passed")


def with_changed_kernel(old, new):
    @dataclass(frozen=True)
    class Changed(Tiled):
        def source(self):
            source = super().source()
            return replace(source, code=source.code.replace(old, new))

    return forcing(lambda problem, _: Choice(Changed(problem.form, False, 16, 32, 16, 1, 2, 2, False)))


def test_selftest_finds_a_wrong_kernel_and_names_it(capsys):
    with with_changed_kernel("p.k", "(p.k - 32u)"):
        assert main(["selftest", "q8_0"]) == 1
    out = capsys.readouterr().out
    assert "FAILED q8_0, M=1 exact: error" in out
    assert "from tiled, tile 16x32x16" in out
    assert "1 of 7 checks passed" in out


def test_selftest_reports_a_kernel_that_fell_back(capsys, caplog):
    with with_changed_kernel("@compute", "@commute"):
        assert main(["selftest", "f32"]) == 0
    assert "Warning: falling back toward the baseline kernel" in capsys.readouterr().out
    caplog.clear()
