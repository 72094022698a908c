"""What other GPUs, drivers and releases of wgpu do, acted out on this one."""

import gc
import re
import weakref
from dataclasses import replace

import numpy as np
import pytest
from support import normal

import cera_wgpu as cw
from cera_wgpu.formats.table import lookup
from cera_wgpu.runtime import adapters, backend, pipelines, timestamps, vulkan
from cera_wgpu.runtime.ahead import Trace
from cera_wgpu.runtime.compilers.compiler import Compiler
from cera_wgpu.tuning.reference import RandomWeights

FLUSHING = """
fn flushed(v: vec2<f32>) -> vec2<f32> { return select(v, vec2(0.0), abs(v) < vec2(0x1p-14f)); }
fn flushing_unpack2x16float(bits: u32) -> vec2<f32> { return flushed(unpack2x16float(bits)); }
fn flushing_pack2x16float(v: vec2<f32>) -> u32 { return pack2x16float(flushed(v)); }
"""
ADD = """
var<storage, read> x: array<f32>;
var<storage, read_write> y: array<f32>;
@compute @workgroup_size(1)
fn main() { y[0] = x[0] + {{ value }}; }
"""
CONVERT = """
var<storage, read> x: array<f32>;
var<storage, read_write> packed: array<u32>;
var<storage, read_write> unpacked: array<f32>;
@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    packed[id.x] = pack2x16float(vec2(x[id.x], -x[id.x]));
    unpacked[id.x] = unpack2x16float(id.x << 16u).y;
}
"""


@pytest.fixture
def flushing(monkeypatch):
    """A device whose conversions flush f16 subnormals, as WGSL allows."""
    build = Compiler.build

    def build_flushing(compiler, source, route):
        code = re.sub(r"\b(un)?pack2x16float\b", r"flushing_\g<0>", source.code) + FLUSHING
        return build(compiler, replace(source, code=code), route)

    monkeypatch.setattr(Compiler, "build", build_flushing)
    return cw.Device()


def test_subnormal_scales_weights_and_caches_survive_a_device_that_flushes_them(flushing):
    for dtype, rms in ("q6_k", 0.02), ("f16", 1e-5):
        w = RandomWeights(lookup(dtype), (8, 256), rms=rms)
        np.testing.assert_allclose(
            cw.from_blocks(w.blocks, dtype, w.shape, device=flushing).astype("f32"), w.values(), rtol=1e-6
        )
    heads = (normal(1, 3, 8) * 1e-5).astype(np.float16).astype(np.float32)
    cache = cw.nn.KVCache(1, 8, 32, dtype="f16", device=flushing)
    result = cw.nn.attention(cache, cw.array(heads, device=flushing))
    np.testing.assert_allclose(result, heads[:, 2:], rtol=1e-6)


def test_the_conversions_that_cannot_flush_are_exact(flushing):
    every = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    x = np.arange(1 << 16, dtype=np.float32) * 2.0**-30  # in 64ths of a subnormal's step, with the ties
    x[-4:] = 2.0**-14, 1.0, 65504.0, 0.5
    kernel = cw.Kernel(CONVERT, checked=False)
    packed, unpacked = kernel(
        cw.array(x, device=flushing), shape=[len(x)] * 2, dtype=["i32", "f32"], grid=1024
    )
    np.testing.assert_array_equal(
        packed.numpy().view(np.uint16), np.stack([x, -x], 1).astype(np.float16).view(np.uint16).ravel()
    )
    finite = np.isfinite(every)
    np.testing.assert_array_equal(unpacked.numpy()[finite], every[finite])


def test_a_device_that_keeps_subnormals_keeps_its_own_conversions(device):
    if "llvmpipe" not in device.adapter.name:
        pytest.skip("only lavapipe is known to keep them")
    (dispatch,) = cw.explain(cw.linear, normal(1, 32), cw.quantize(normal(8, 32), "q4_0"))
    assert "unpack2x16float" in dispatch.wgsl and "cera_unpack" not in dispatch.wgsl


def posing(monkeypatch, **changes):
    """A Device whose adapter says these things of itself."""
    choose = adapters.choose

    def changed(*arguments, **options):
        adapter, handle = choose(*arguments, **options)
        return replace(adapter, **changes), handle

    monkeypatch.setattr(adapters, "choose", changed)
    return cw.Device()


def test_metal_gets_no_workgroup_over_256_threads_and_no_int8_kernel(monkeypatch):
    device = posing(monkeypatch, backend="metal", kind="integrated")
    w = cw.quantize(np.ones((64, 8192)), "q4_0", device=device)
    trace = Trace().follow(lambda: [cw.linear(np.ones((m, 8192)), w, precision="fast") for m in (1, 4, 100)])
    assert device.profile.threads == max(kernel.threads for kernel, _ in trace.kernels) == 256
    assert "int8" not in {getattr(kernel, "arithmetic", "") for kernel, _ in trace.kernels}


@pytest.mark.parametrize(
    ("facts", "cores", "sizes", "int8"),
    [
        (
            {"int8_dot": 1, "amd_cores": 96, "smallest_subgroup": 64, "largest_subgroup": 64},
            96,
            (64, 64),
            True,
        ),
        ({"int8_dot": 0, "amd_cores": 0, "smallest_subgroup": 0, "largest_subgroup": 0}, 32, (32, 64), False),
        ({}, 32, (32, 64), True),
    ],
)
def test_a_profile_has_what_vulkan_tells_and_otherwise_its_familys_values(
    device, monkeypatch, tmp_path, facts, cores, sizes, int8
):
    monkeypatch.setenv("CERA_WGPU_CACHE", str(tmp_path))
    info, family = device.stream.device.adapter.info, "AMD GCN" if sizes == (64, 64) else "AMD RDNA"
    for ask in {(info["vendor_id"], info["device_id"]): facts}.copy, pytest.fail:  # then it is on disk
        monkeypatch.setattr(vulkan, "facts_by_device", ask)
        profile = posing(monkeypatch, name="AMD Radeon", backend="vulkan", kind="discrete").profile
        assert (profile.family, profile.cores, profile.subgroup_sizes) == (family, cores, sizes)
        assert profile.int8_dot == (int8 and device.profile.int8_dot)


def test_vulkan_answers_for_this_adapter(device):
    if device.adapter.backend != "vulkan":
        pytest.skip("needs Vulkan")
    info = device.stream.device.adapter.info
    facts = vulkan.facts_by_device()[info["vendor_id"], info["device_id"]]
    assert 4 <= facts["smallest_subgroup"] <= facts["largest_subgroup"] <= 128


@pytest.fixture
def zero_timestamps(monkeypatch):
    monkeypatch.setattr(timestamps, "_seconds", lambda stream, queries: [0.0] * (queries.count // 2))


def test_a_profile_says_when_timestamps_are_zero(zero_timestamps, caplog):
    with cw.profile() as profile:
        cw.array(normal(4)) + 1
    assert [(row.calls, row.seconds) for row in profile.rows] == [(1, 0.0)]
    assert "timestamps are all zero" in caplog.text
    assert "0.0%" in str(profile)
    caplog.clear()


def test_the_tuner_then_takes_the_hosts_clock(zero_timestamps, monkeypatch, tmp_path):
    monkeypatch.setenv("CERA_WGPU_CACHE", str(tmp_path))
    monkeypatch.setattr("cera_wgpu.tuning.workload.MOST_COPIES", 2)
    w = cw.quantize(normal(8, 32), "q4_0", device=cw.Device())
    (result,) = cw.tune(cw.linear, normal(1, 32), w, seconds=0.01, progress=False)
    assert result.seconds > 0 and result.default_seconds > 0


def test_a_long_profile_holds_few_query_sets(device, monkeypatch):
    handle, live, most = device.stream.device, weakref.WeakSet(), []
    create = handle.create_query_set

    def create_and_count(**options):
        live.add(queries := create(**options))
        most.append(len(live))
        return queries

    monkeypatch.setattr(handle, "create_query_set", create_and_count)
    x = cw.array(np.zeros(4))
    with cw.profile() as profile:
        for _ in range(40):
            x = x + 1
            device.synchronize()
    assert len(most) == sum(row.calls for row in profile.rows) == x.numpy()[0] == 40
    assert max(most) <= 16  # half of Metal's


@pytest.mark.parametrize("name", ["libf", "error_handler"])
def test_a_wgpu_that_lacks_a_private_name_is_refused_in_plain_words(monkeypatch, name):
    monkeypatch.delattr(backend.load(False)._api, name)
    with pytest.raises(cw.DeviceError, match=rf"cannot use wgpu \d.*has no {name}.*pip install"):
        backend.Backend(dawn=False)


def test_so_is_one_whose_devices_lack_one(monkeypatch):
    runtime = backend.load(False)
    monkeypatch.delattr(runtime._api.GPUDevice, "_poll")
    with pytest.raises(cw.DeviceError, match="has no _poll"):
        cw.Device(route="naga")


def test_a_pipeline_that_leaves_the_cache_is_freed(monkeypatch):
    monkeypatch.setattr(pipelines, "CAPACITY", 3)
    device, live = cw.Device(), weakref.WeakSet()
    for value in range(8):
        kernel = cw.Kernel(ADD, constants={"value": value}, checked=False)
        assert kernel(cw.array([1.0], device=device), shape=1, grid=1).numpy() == 1 + value
        live.update(device.pipelines._cache.values())
    gc.collect()
    assert len(live) == 3
