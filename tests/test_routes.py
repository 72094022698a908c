"""Choosing a route, falling back, and passthrough. The spirv tests need the [spirv] extra."""

import importlib.util
import os
import struct
import subprocess
import sys
from dataclasses import dataclass, replace

import pytest
from support import DATA, assert_product, normal, weights

import cera_wgpu as cw
from cera_wgpu.errors import CompileError
from cera_wgpu.kernels.base import BuiltIn
from cera_wgpu.kernels.few_row import FewRow
from cera_wgpu.kernels.helpers import RoundInt8
from cera_wgpu.kernels.staged import Tiled
from cera_wgpu.ops.launch import forcing
from cera_wgpu.planning.problem import Choice
from cera_wgpu.runtime import backend
from cera_wgpu.runtime.compilers import shader_cache, tint
from cera_wgpu.runtime.routes import PASSTHROUGH
from cera_wgpu.runtime.source import link

HIGH_PRODUCT = (DATA / "high_product.spv").read_bytes()


@pytest.fixture
def routes(device):
    if device.route == "dawn":
        pytest.skip("Dawn has one route")
    return device.usable_routes


@pytest.fixture
def passthrough(routes, open_device):
    if "spirv" not in routes:
        pytest.skip("needs the [spirv] extra and Vulkan")
    return open_device("spirv")


def multiply(device):
    """Checks a product, and gives its dispatches."""
    x, (w, values) = normal(20, 64), weights("q4_0", 9, 64, device=device)
    assert_product(cw.linear(x, w), x, values)
    return cw.explain(cw.linear, x, w)


def warnings(caplog):
    messages = [record.getMessage() for record in caplog.records if record.name == "cera_wgpu"]
    caplog.clear()
    return messages


def test_each_usable_route_runs_and_is_reported(device, open_device):
    for route in device.usable_routes:
        assert open_device(route).route == route
        assert {dispatch.route for dispatch in multiply(open_device(route))} == {route}


def test_the_default_is_unchecked_then_spirv_then_naga(routes, monkeypatch):
    monkeypatch.delenv("CERA_WGPU_ROUTE", raising=False)
    device = cw.Device(disable=["matrix"])  # which rules Dawn out
    extra = importlib.util.find_spec("pydawn") is not None and device.adapter.backend == "vulkan"
    assert ("spirv" in routes) == extra
    without_unchecked = "spirv" if extra else "naga"
    assert device.route == ("unchecked" if backend.load(False).has_unchecked else without_unchecked)
    monkeypatch.setattr(backend.Backend, "has_unchecked", False)
    assert cw.Device(disable=["matrix"]).route == without_unchecked


def test_an_argument_overrides_the_environment(routes, monkeypatch):
    monkeypatch.setenv("CERA_WGPU_ROUTE", "glsl")
    with pytest.raises(cw.DeviceError, match=r"unknown route 'glsl'.*naga"):
        cw.Device()
    assert cw.Device(route="naga").route == "naga"


def test_a_route_that_cannot_work_says_what_it_needs(routes, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydawn", None)
    monkeypatch.setattr(backend.Backend, "has_unchecked", False)
    with pytest.raises(cw.DeviceError, match=r"cera-wgpu\[spirv\]"):
        cw.Device(route="spirv")
    with pytest.raises(cw.DeviceError, match=r"wgpu 0\.32"):
        cw.Device(route="unchecked")
    monkeypatch.setitem(sys.modules, "wgpudawn", None)
    with pytest.raises(cw.DeviceError, match=r"cera-wgpu\[dawn\]"):
        backend.Backend(dawn=True)


def with_line(line):
    """Forces a tiled kernel whose WGSL has one more line."""

    @dataclass(frozen=True)
    class Changed(Tiled):
        def source(self):
            source = super().source()
            return replace(source, code=source.code + line)

    return forcing(lambda problem, _: Choice(Changed(problem.form, False, 16, 32, 16, 1, 2, 2, False)))


def test_a_kernel_that_does_not_compile_gives_way_to_the_baseline_with_one_warning(caplog):
    device = cw.Device()
    with with_line("const broken = missing;"):
        (dispatch,) = multiply(device)
        cw.linear(normal(21, 64), weights("q4_0", 9, 64, device=device)[0])
    assert "broken" not in dispatch.wgsl
    (warning,) = warnings(caplog)
    assert "baseline" in warning
    assert "> const broken = missing;" in warning


def breaking(monkeypatch, body, when=lambda kernel: True):
    original = body.source

    def source(kernel):
        made = original(kernel)
        return replace(made, code=made.code + "const broken = missing;") if when(kernel) else made

    monkeypatch.setattr(body, "source", source)


@pytest.mark.parametrize("k", [256, 1 << 18], ids=["whole", "split"])
def test_a_kernel_that_does_not_compile_gives_way_to_the_next_best(monkeypatch, caplog, k):
    device = cw.Device()
    if not (device.profile.int8_dot and device.profile.subgroups):
        pytest.skip("the next best kernel is the baseline's")
    breaking(monkeypatch, FewRow, lambda kernel: kernel.rounding == "inline")
    x, (w, values) = normal(1, k), weights("q4_0", 8, k, device=device)
    assert_product(cw.linear(x, w, precision="fast"), x, values, "fast")
    dispatches = cw.explain(cw.linear, x, w, precision="fast")
    assert [dispatch.variant for dispatch in dispatches[:2]] == ["round_int8", "gemv"]
    assert len(warnings(caplog)) == 1


def test_a_broken_helper_takes_its_matmul_with_it_and_a_last_resort_raises(monkeypatch, caplog):
    device = cw.Device()
    breaking(monkeypatch, RoundInt8)
    x, (w, values) = normal(2, 256), weights("q4_0", 8, 256, device=device)
    assert_product(cw.linear(x, w, precision="fast"), x, values, "fast")
    caplog.clear()
    breaking(monkeypatch, BuiltIn)
    with pytest.raises(CompileError, match="const broken = missing"):
        cw.linear(normal(40, 256), w)


def test_a_kernel_that_only_naga_refuses_is_passed_through(passthrough, caplog):
    with with_line("fn for_tint_alone() -> vec4<f32> { return vec4(f32(dot4U8Packed(1u, 1u))); }"):
        (dispatch,) = multiply(cw.Device(route="naga"))
    assert dispatch.route == "spirv"
    assert "for_tint_alone" in dispatch.wgsl
    (warning,) = warnings(caplog)
    assert "passing a kernel through" in warning


def test_where_tint_cannot_start_the_default_is_naga(passthrough, monkeypatch, tmp_path):
    def refuse():
        raise CompileError("no adapter for Dawn")

    monkeypatch.setattr(tint, "_dawn", refuse)
    monkeypatch.setenv("CERA_WGPU_CACHE", str(tmp_path))
    monkeypatch.delenv("CERA_WGPU_ROUTE", raising=False)
    assert cw.Device().route == "naga"
    with pytest.raises(cw.DeviceError, match=r"\[spirv\].*no adapter for Dawn"):
        cw.Device(route="spirv")


def test_passthrough_bypasses_naga(passthrough):
    a, b = (cw.array(values, device=passthrough) for values in ([2**30, 2**31 - 1], [12, 2**31 - 1]))
    launch = {"shape": 2, "dtype": "i32", "grid": 2}
    assert cw.Kernel(HIGH_PRODUCT)(a, b, **launch).numpy().tolist() == [3, 2**30 - 1]
    with pytest.raises(cw.DeviceError, match="UMulExtended"):
        cw.Kernel(HIGH_PRODUCT, checked=True)(a, b, **launch)


def test_built_in_kernels_reach_the_driver_as_tints_spirv(passthrough, monkeypatch):
    modules, original = [], backend.Backend.passthrough_module
    device = cw.Device(route="spirv")
    monkeypatch.setattr(type(device.stream.device), "create_shader_module", None)
    monkeypatch.setattr(
        backend.Backend, "passthrough_module", lambda *args: modules.append(args[-1]) or original(*args)
    )
    multiply(device)
    assert {struct.unpack_from("<I", code, 8)[0] >> 16 for code in modules} == {23}  # Tint's generator id


def test_a_capability_that_the_device_has_not_enabled_never_reaches_the_driver(passthrough):
    with_dot_product = HIGH_PRODUCT[:20] + struct.pack("<2I", 2 << 16 | 17, 6019) + HIGH_PRODUCT[20:]
    one = cw.array([1], device=passthrough)
    with pytest.raises(cw.DeviceError, match="capability 6019"):
        cw.Kernel(with_dot_product)(one, one, shape=1, dtype="i32", grid=1)
    summed = link(
        "var<storage, read_write> y: array<u32>;\n"
        "@compute @workgroup_size(8) fn main() { y[0] = subgroupAdd(1u); }"
    )
    with pytest.raises(cw.DeviceError, match="has not enabled"):
        cw.Device(route="spirv", disable=["subgroups"]).pipelines.compiler.compile(summed, PASSTHROUGH)


def test_a_second_process_needs_no_tint(passthrough, tmp_path):
    script = (
        "import sys, cera_wgpu as cw; x = cw.array([2.0], device=cw.Device(route='spirv'));"
        "print((x * x).numpy()[0], 'pydawn.webgpu' in sys.modules)"
    )
    env = os.environ | {"CERA_WGPU_CACHE": str(tmp_path)}
    outputs = [subprocess.check_output([sys.executable, "-c", script], env=env).split() for _ in range(2)]
    assert outputs == [[b"4.0", b"True"], [b"4.0", b"False"]]


@pytest.fixture
def shaders(tmp_path, monkeypatch):
    monkeypatch.setenv("CERA_WGPU_CACHE", str(tmp_path))
    return tmp_path / "shaders"


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?", lambda data: data * 2]
)
def test_a_damaged_cache_entry_is_made_again(shaders, damage):
    assert shader_cache.cached(("key",), lambda: b"first") == b"first"
    assert shader_cache.cached(("key",), pytest.fail) == b"first"
    (entry,) = shaders.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert shader_cache.cached(("key",), lambda: b"second") == b"second"
    assert shader_cache.cached(("key",), pytest.fail) == b"second"


def test_an_entry_under_anothers_name_is_not_taken(shaders):
    for key in (b"a", b"b"):
        shader_cache.cached((key,), key.upper)
    first, second = shaders.iterdir()
    first.write_bytes(second.read_bytes())
    assert [shader_cache.cached((key,), key.upper) for key in (b"a", b"b")] == [b"A", b"B"]


def test_a_cache_folder_that_cannot_be_written(shaders):
    shaders.write_text("a file in the way")
    assert shader_cache.cached(("key",), lambda: b"made") == b"made"


def test_the_cache_drops_what_was_used_longest_ago(shaders, monkeypatch):
    monkeypatch.setattr(shader_cache, "LARGEST_BYTES", 25000)
    for key in "ab":
        shader_cache.cached((key,), lambda: bytes(10000))
    for entry in shaders.iterdir():
        os.utime(entry, (0, 0))
    shader_cache.cached(("a",), pytest.fail)
    shader_cache.cached(("c",), lambda: bytes(10000))
    assert [len(shader_cache.cached((key,), bytes)) for key in "acb"] == [10000, 10000, 0]
