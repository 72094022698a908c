"""Finding out what an open device can do. Where adapters are silent or wrong, a shader gives the answer."""

from dataclasses import replace
from typing import Any

from cera_wgpu.errors import CompileError
from cera_wgpu.runtime import capabilities, source, vulkan
from cera_wgpu.runtime.adapters import Adapter
from cera_wgpu.runtime.capabilities import DeviceProfile
from cera_wgpu.runtime.families import family_of
from cera_wgpu.runtime.pipelines import Pipelines
from cera_wgpu.runtime.stream import Stream

# Each Metal pipeline has a thread limit of its own, which depends on its registers. wgpu does not look at it,
# and Metal skips a larger dispatch in silence.
METAL_THREADS = 256
_SUBGROUPS = {"subgroup", "subgroups"}


def probe(
    plain: DeviceProfile, adapter: Adapter, stream: Stream, pipelines: Pipelines, off: set[str]
) -> DeviceProfile:
    """Returns `plain` with the GPU's sizes, and with the optional features that work and are not `off`."""
    features, handle = set(stream.device.features), stream.device.adapter
    facts = vulkan.facts(handle.info) if adapter.backend == "vulkan" else {}
    family = family_of(f"{handle.info['vendor']} {adapter.name}")
    sizes = facts.get("smallest_subgroup", 0), facts.get("largest_subgroup", 0)
    pipelines.flushes_f16 = not _passes("lib/probe_subnormals.wgsl", stream, pipelines)
    int8_dot = (
        "int8-dot" not in off and not pipelines.route.passthrough and _has_int8_dot(adapter, handle, facts)
    )
    return replace(
        plain,
        family=family.name,
        cores=sum(count for name, count in facts.items() if name.endswith("_cores")) or family.cores,
        registers=family.registers,
        shared_bytes=family.shared_bytes,
        subgroup_sizes=sizes if all(sizes) else family.subgroup_sizes,
        f16="shader-f16" in features,
        subgroups=bool(features & _SUBGROUPS) and _passes("lib/probe_subgroups.wgsl", stream, pipelines),
        int8_dot=int8_dot and _passes("lib/probe_dot.wgsl", stream, pipelines),
        matrix=capabilities.matrix_units(features, stream.backend.matrix_configs(handle)),
        threads=min(plain.threads, METAL_THREADS) if adapter.backend == "metal" else plain.threads,
    )


def _has_int8_dot(adapter: Adapter, handle: Any, facts: dict[str, int]) -> bool:
    """Whether packed dot products are instructions. Emulated ones are slower than floats on a GPU."""
    if adapter.backend == "vulkan":
        return adapter.kind == "cpu" or bool(facts.get("int8_dot", True))
    if adapter.backend == "dx12":  # FXC, which emulates them, is the compiler without subgroups
        return bool(_SUBGROUPS & set(handle.features))
    return False  # the shading languages of Metal and OpenGL have no such operation


def _passes(template: str, stream: Stream, pipelines: Pipelines) -> bool:
    """Whether a probe compiles, and each of its 64 threads writes a 1."""
    answers = memoryview(bytearray(256))
    with stream.lock, stream.checked():
        try:
            handle, layout, pipeline = pipelines.compiler.compile(
                source.render(template, {}), pipelines.route
            )
        except CompileError:
            return False
        out = stream.buffer(len(answers))
        group = stream.bind_group(layout, [out])
        stream.pending.append((pipeline, stream.backend.argument(group), 1, 1, 1, (handle, group)))
        stream.read(out, answers)
    return set(answers.cast("I")) == {1}
