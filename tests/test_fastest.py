"""The fastest route, the device of models, and what must go on working when that is Dawn."""

import os
import sys
from dataclasses import replace

import numpy as np
import pytest
from support import normal

import cera_wgpu as cw
from cera_wgpu.cli import info, main
from cera_wgpu.runtime import adapters, backend, capabilities
from cera_wgpu.runtime import device as devices
from cera_wgpu.runtime.capabilities import MatrixUnits

FEATURES = {"shader-f16", "chromium-experimental-subgroup-matrix"}
COUNT = """
var<storage, read> x: array<f32>;
var<storage, read_write> y: array<f32>;
@compute @workgroup_size(4)
fn main(@builtin(local_invocation_index) i: u32) {
    y[i] += x[i] * p.by;
    y[p.far] = y[p.far];
}
"""


def config(operands, sums, size=8):
    shape = {"m": size, "n": size, "k": size, "max_subgroup_size": 32}
    return {"component_type": operands, "result_component_type": sums, **shape}


@pytest.fixture(autouse=True)
def no_route_named(monkeypatch):
    monkeypatch.delenv("CERA_WGPU_ROUTE", raising=False)
    monkeypatch.setattr(devices, "_for_models", [])


@pytest.fixture
def dawn():
    device = cw.Device(route="fastest")
    if device.route != "dawn":
        pytest.skip("needs the [dawn] extra, and an adapter with matrix units")
    return device


def test_fragments_have_f32_sums_and_f16_operands_where_they_can():
    metal = [config("f32", "f32"), config("f16", "f16")]
    assert capabilities.matrix_units(FEATURES, metal) == MatrixUnits(8, 8, 8, 32, "f32")
    both = [config("f32", "f32", 16), config("f16", "f32")]
    assert capabilities.matrix_units(FEATURES, both) == MatrixUnits(8, 8, 8, 32, "f16")
    assert capabilities.matrix_units(FEATURES, [config("f16", "f16"), config("i8", "i32")]) is None


def test_dawn_is_taken_only_for_its_matrix_units(dawn):
    assert dawn.profile.matrix
    assert cw.Device(route="fastest", disable=["matrix"]).route == cw.Device().route != "dawn"
    assert devices.model_device() is devices.model_device()
    assert devices.model_device().route == "dawn"


@pytest.mark.parametrize("failure", [cw.DeviceError("not installed"), OSError("a broken library")])
def test_the_usual_route_remains_when_dawn_fails(monkeypatch, failure):
    usual, load = cw.Device().route, backend.load

    def load_or_fail(dawn):
        if dawn:
            raise failure
        return load(dawn)

    monkeypatch.setattr(backend, "load", load_or_fail)
    assert devices.model_device() is cw.default_device()
    monkeypatch.setattr(adapters, "with_matrix_units", lambda *_: adapters.choose(None, None, dawn=False))
    assert cw.Device(route="fastest").route == usual


def test_dawn_does_not_trade_a_gpu_that_it_refuses_for_a_cpu(dawn, monkeypatch):
    gpu = replace(dawn.adapter, name="A GPU with an old driver", kind="integrated")
    monkeypatch.setattr(adapters, "_enumerated", lambda: [(gpu, None)])
    assert (adapters.with_matrix_units(None, None) is None) == (dawn.adapter.kind != "discrete")


def test_a_named_route_also_serves_models(monkeypatch):
    monkeypatch.setenv("CERA_WGPU_ROUTE", "naga")
    monkeypatch.setattr(adapters, "with_matrix_units", pytest.fail)
    assert devices.model_device() is cw.default_device()


def test_the_command_line_takes_it_and_dawn_prints_nothing(capfd, monkeypatch):
    listing = backend.Backend.adapters

    def noisy(runtime):
        os.write(2, b"Warning: from C++" * runtime.dawn)
        return listing(runtime)

    monkeypatch.setattr(backend.Backend, "adapters", noisy)
    assert main(["info", "--route", "fastest"]) == 0
    os.write(2, b"ours")
    out, err = capfd.readouterr()
    assert f"Route     {cw.Device(route='fastest').route}:" in out
    assert err == "ours"


@pytest.mark.parametrize(("options", "route"), [([], "fastest"), (["--route", "naga"], "naga")])
def test_commands_load_models_on_it_unless_a_route_is_named(monkeypatch, options, route):
    monkeypatch.setattr("cera_wgpu.cli.Device", lambda *_, route, **__: sys.exit(route))
    with pytest.raises(SystemExit, match=route):
        main(["bench", "--model", "model.gguf", *options])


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
    assert "--route fastest" in (note := next(info._notes(device))) and "pip install" not in note


def test_a_profile_with_no_device_sees_the_device_of_models(monkeypatch):
    other = cw.Device()
    other.route = "dawn"
    monkeypatch.setattr(devices, "_dawn_adapter", lambda *_: True)
    monkeypatch.setattr(devices, "Device", lambda route: other)
    for _ in "it opens in the block", "it is open":
        with cw.profile() as profile:
            for device in devices.model_device(), cw.default_device():
                cw.array(normal(4), device=device) + 1
        assert sum(row.calls for row in profile.rows) == 2
    assert devices.model_device() is other


@pytest.fixture
def without_checks():
    """On the fastest route, or acting as if that were Dawn."""
    device = cw.Device(route="fastest")
    device.executor.companion = device.executor.companion or (lambda: cw.Device(route="naga").pipelines)
    return device


def test_a_checked_kernel_runs_in_order_with_the_others(without_checks):
    kernel, x = cw.Kernel(COUNT), cw.array(normal(4), device=without_checks)

    def twice(x):
        for by in 2.0, 3.0:
            x = kernel(x + 1, shape=4, grid=1, zeroed=True, parameters={"by": by, "far": 1 << 28})
        return x + 1

    expected = ((normal(4) + 1) * 2 + 1) * 3 + 1
    compiled = cw.compile(twice)
    compiled(x + 5)
    for result in twice(x), compiled(x):
        assert result.device is without_checks
        np.testing.assert_allclose(result, expected, rtol=1e-6)
    assert [dispatch.route for dispatch in cw.explain(twice, x) if dispatch.variant == "own"] == ["naga"] * 2
    with pytest.raises(cw.DeviceError, match="missing"):
        cw.Kernel(COUNT + "const broken = missing;")(x, shape=4, grid=1, parameters={"by": 1.0, "far": 0})
