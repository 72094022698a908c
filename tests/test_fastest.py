"""The default route: Dawn where it gives matrix units, and otherwise wgpu."""

import logging
import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

import cera_wgpu as cw
from cera_wgpu.cli import info, main
from cera_wgpu.runtime import adapters, backend, capabilities
from cera_wgpu.runtime.capabilities import MatrixUnits
from cera_wgpu.runtime.compilers.compiler import Compiler

FEATURES = {"shader-f16", "chromium-experimental-subgroup-matrix"}


def config(operands, sums, size=8):
    shape = {"m": size, "n": size, "k": size, "max_subgroup_size": 32}
    return {"component_type": operands, "result_component_type": sums, **shape}


@pytest.fixture(autouse=True)
def no_route_named(monkeypatch):
    monkeypatch.delenv("CERA_WGPU_ROUTE", raising=False)


@pytest.fixture
def dawn():
    device = cw.Device()
    if device.route != "dawn":
        pytest.skip("needs the [dawn] extra, and an adapter with matrix units")
    return device


def test_fragments_have_f32_sums_and_f16_operands_where_they_can():
    metal = [config("f32", "f32"), config("f16", "f16")]
    assert capabilities.matrix_shapes(FEATURES, metal) == [MatrixUnits(8, 8, 8, 32, "f32")]
    both = [config("f32", "f32", 16), config("f16", "f32")]
    assert capabilities.matrix_shapes(FEATURES, both)[0] == MatrixUnits(8, 8, 8, 32, "f16")
    assert not capabilities.matrix_shapes(FEATURES, [config("f16", "f16"), config("i8", "i32")])


def test_dawn_is_taken_only_for_its_matrix_units(dawn):
    assert dawn.profile.matrix
    assert cw.Device(route="fastest").route == "dawn" != cw.Device(disable=["matrix"]).route


@pytest.mark.parametrize("failure", [cw.DeviceError("not installed"), OSError("a broken library")])
def test_wgpu_takes_over_with_one_log_line_when_dawn_fails(monkeypatch, caplog, failure):
    usual, load = cw.Device(disable=["matrix"]).route, backend.load

    def load_or_fail(dawn):
        if dawn:
            raise failure
        return load(dawn)

    monkeypatch.setattr(backend, "load", load_or_fail)
    for _ in "in listing adapters", "in opening one":
        with caplog.at_level(logging.INFO, "cera_wgpu"):
            assert cw.Device().route == usual
        assert caplog.messages == [f"using wgpu in place of Dawn: {failure}"]
        caplog.clear()
        monkeypatch.setattr(adapters, "with_matrix_units", lambda *_: adapters.choose(None, None, dawn=False))


def test_dawn_does_not_trade_a_gpu_that_it_refuses_for_a_cpu(device, monkeypatch):
    cpu, gpu = replace(device.adapter, kind="cpu"), replace(device.adapter, name="A GPU", kind="integrated")
    monkeypatch.setattr(
        adapters, "_offered", lambda dawn: [(cpu if dawn else gpu, SimpleNamespace(features=FEATURES))]
    )
    monkeypatch.setattr(backend.Backend, "matrix_configs", lambda *_: [config("f16", "f32")])
    with pytest.raises(cw.DeviceError, match="refuses the driver of A GPU"):
        adapters.with_matrix_units(None, None)


def test_a_named_route_leaves_dawn_alone(monkeypatch):
    monkeypatch.setenv("CERA_WGPU_ROUTE", "naga")
    monkeypatch.setattr(adapters, "with_matrix_units", pytest.fail)
    assert cw.Device().route == "naga"


def test_the_command_line_takes_it_and_dawn_prints_nothing(capfd, monkeypatch):
    listing = backend.Backend.adapters

    def noisy(runtime):
        os.write(2, b"Warning: from C++" * runtime.dawn)
        return listing(runtime)

    monkeypatch.setattr(backend.Backend, "adapters", noisy)
    assert main(["info"]) == 0
    os.write(2, b"ours")
    out, err = capfd.readouterr()
    assert f"Route     {cw.Device().route}:" in out
    assert err == "ours"


def test_the_hint_is_for_a_gpu_with_matrix_units_and_no_dawn(monkeypatch):
    device = cw.Device()
    monkeypatch.setattr(type(device.stream.device.adapter), "features", {"cooperative-matrix"})
    monkeypatch.setitem(sys.modules, "wgpudawn", None)
    device.adapter = replace(device.adapter, kind="cpu")
    assert info.dawn_hint(device) is None
    device.adapter = replace(device.adapter, kind="discrete")
    assert "cera-wgpu[dawn]" in info.dawn_hint(device)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: object())
    assert info.dawn_hint(device) is None


def test_matrix_units_that_multiply_wrongly_are_not_used(dawn, monkeypatch, caplog):
    build = Compiler.build

    def transposing(compiler, source, route):
        return build(compiler, replace(source, code=source.code.replace("col_major", "row_major")), route)

    monkeypatch.setattr(Compiler, "build", transposing)
    device = cw.Device()
    assert device.route != "dawn" and not device.profile.matrix
    assert caplog.messages == ["using wgpu in place of Dawn: its matrix units failed their check"]
    caplog.clear()
