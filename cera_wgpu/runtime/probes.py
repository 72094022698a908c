"""Finding out what an open device can do. Where adapters are silent or wrong, a shader gives the answer."""

from dataclasses import replace
from functools import partial
from typing import Any

from cera_wgpu.errors import CompileError
from cera_wgpu.runtime import capabilities, source, vulkan
from cera_wgpu.runtime.adapters import Adapter
from cera_wgpu.runtime.capabilities import DeviceProfile, MatrixUnits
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
    profile = _sized(plain, f"{handle.info['vendor']} {adapter.name}", facts, features)
    pipelines.subgroup_size, passes = profile.subgroup_size, partial(_passes, stream, pipelines)
    pipelines.flushes_f16 = not passes("subnormals")
    int8_dot = (
        "int8-dot" not in off and not pipelines.route.passthrough and _has_int8_dot(adapter, handle, facts)
    )

    def matrix_units(sums: str) -> MatrixUnits | None:
        shapes = capabilities.matrix_shapes(features, stream.backend.matrix_configs(handle), sums)
        sized = (units._replace(size=profile.subgroup_size or units.size) for units in shapes)
        return next((units for units in sized if passes("matrix", units=units)), None)

    return replace(
        profile,
        f16="shader-f16" in features,
        subgroups=bool(features & _SUBGROUPS) and passes("subgroups"),
        int8_dot=int8_dot and passes("dot"),
        matrix=matrix_units("f32"),
        int8_matrix=matrix_units("i32"),
        threads=min(profile.threads, METAL_THREADS) if adapter.backend == "metal" else profile.threads,
    )


def _sized(plain: DeviceProfile, name: str, facts: dict[str, int], features: set[str]) -> DeviceProfile:
    """What the driver tells comes first, and the family's values fill in the rest."""
    smallest, largest = facts.get("smallest_subgroup", 0), facts.get("largest_subgroup", 0)
    family, size, threads = family_of(name, smallest), None, plain.threads
    if smallest < largest:
        size = max(smallest, 8) if family.narrow else largest
        threads = min(threads, size * facts.get("most_subgroups", 0) or threads)
    return replace(
        replace(plain, **vars(family)),
        cores=sum(count for fact, count in facts.items() if fact.endswith("_cores")) or family.cores,
        subgroup_sizes=(smallest, largest) if largest else family.subgroup_sizes,
        subgroup_size=size if "subgroup-size-control" in features else None,
        threads=threads,
    )


def _has_int8_dot(adapter: Adapter, handle: Any, facts: dict[str, int]) -> bool:
    """Whether packed dot products are instructions. Emulated ones are slower than floats on a GPU."""
    if adapter.backend == "vulkan":
        return adapter.kind == "cpu" or bool(facts.get("int8_dot", True))
    if adapter.backend == "dx12":  # FXC, which emulates them, is the compiler without subgroups
        return bool(_SUBGROUPS & set(handle.features))
    return False  # the shading languages of Metal and OpenGL have no such operation


def _passes(stream: Stream, pipelines: Pipelines, name: str, **context: object) -> bool:
    """Whether a probe compiles, and each of its first 64 threads writes a 1."""
    shader = source.with_subgroup_size(
        source.render(f"lib/probe_{name}.wgsl", context), pipelines.subgroup_size
    )
    with stream.lock, stream.checked():
        try:
            compiled = pipelines.compiler.compile(shader, pipelines.route)
        except CompileError:
            return False
        return _writes_ones(stream, *compiled)


def _writes_ones(stream: Stream, handle: Any, layout: Any, pipeline: Any) -> bool:
    answers = memoryview(bytearray(256))
    out = stream.buffer(len(answers))
    group = stream.bind_group(layout, [out])
    stream.pending.append((pipeline, stream.backend.argument(group), 1, 1, 1, (handle, group)))
    stream.read(out, answers)
    return set(answers.cast("I")) == {1}
