"""The command line: its options, how it ends, and `info`."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

import cera_wgpu as cw
from cera_wgpu.cli import info, main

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


@pytest.mark.parametrize(
    ("line", "near"),
    [
        ("serv m.gguf", "serve"),
        ("run m.gguf --temprature 0.5", "--temperature"),
        ("run m.gguf --max_tokens=5", "--max-tokens"),
        ("run m.gguf -seed 5", "--seed"),
        ("--adaptor=0 info", "--adapter"),
        ("run m.gguf --cache q8", "q8_0"),
        ("quantize m.gguf out.gguf --to Q4KM", "q4_k_m"),
        ("bench --dtype q6k", "q6_k"),
        ("selftest atention", "attention"),
        ("multiply", None),
        ("info --colour", None),
    ],
)
def test_a_typing_mistake_gets_the_near_name(line, near, capsys, device, monkeypatch):
    monkeypatch.setattr("cera_wgpu.cli.Device", lambda *given, **named: device)
    with pytest.raises(SystemExit, match=r"^[12]$"):
        sys.exit(main(line.split()))
    assert re.findall(r"did you mean (\S+)\?", capsys.readouterr().err) == ([near] if near else [])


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
    monkeypatch.delenv("CERA_WGPU_ROUTE", raising=False)
    device = cw.Device(disable=["matrix"])
    device.adapter = replace(device.adapter, kind="discrete")
    features = {"cooperative-matrix"} if listed else set()
    monkeypatch.setattr(type(device.stream.device.adapter), "features", features)
    monkeypatch.setitem(sys.modules, "wgpudawn", None)
    monkeypatch.setitem(sys.modules, "wgpudawn", None)
    assert any("cera-wgpu[dawn]" in note for note in info._notes(device)) == listed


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


def test_a_closed_stdout_is_no_error(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert main(["info"]) == 0


@pytest.mark.skipif(os.name == "nt", reason="Windows has no broken pipes")
def test_a_reader_that_has_gone_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        ended = subprocess.run([*COMMAND, "info"], stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert ended.returncode == 141
    assert "BrokenPipe" not in ended.stderr
