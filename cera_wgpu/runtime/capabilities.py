"""The DeviceProfile: what a device can run and how large it is, as plain values for planning."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cera_wgpu.errors import DeviceError
from cera_wgpu.runtime.families import Sizes

OPTIONAL = ("f16", "subgroups", "int8-dot", "matrix")

# An allow-list, because wgpu refuses a device that asks for some of the features that it lists.
_FEATURES = {
    "shader-f16": "f16",
    "subgroup": "subgroups",
    "subgroups": "subgroups",
    "subgroup-size-control": "subgroups",
    "chromium-experimental-subgroup-matrix": "matrix",
    "timestamp-query": None,
    "spirv-shader-passthrough": None,
    "implicit-device-synchronization": None,
    "mappable-primary-buffers": None,
    "host-mapped-pointer": None,
}
_DEPTHS = {"f32": (8, 16), "f16": (8, 16), "i8": (8, 16, 32)}  # of the fragments that kernels can load


class MatrixUnits(NamedTuple):
    """The shape of a matrix unit's matmul, the size of its subgroup, and the type of the operands."""

    m: int
    n: int
    k: int
    size: int
    dtype: str = "f16"  # or "f32", or "i8"

    @property
    def sums(self) -> str:
        return "i32" if self.dtype == "i8" else "f32"


@dataclass(frozen=True)
class DeviceProfile(Sizes):
    """Everything that planning knows of a device, so a plan can be made for a GPU that is not present.

    The defaults are those of an unknown GPU with WebGPU's default limits and no optional feature.
    """

    cpu: bool = False
    subgroup_size: int | None = None  # that built-in kernels ask for, where they can and there is a choice
    f16: bool = False
    int8_dot: bool = False
    subgroups: bool = False  # and aligned groups of eight threads share one
    matrix: MatrixUnits | None = None
    int8_matrix: MatrixUnits | None = None
    threads: int = 256  # of a workgroup
    workgroup_bytes: int = 16384
    storage_buffers: int = 8
    binding_bytes: int = 128 << 20
    grid: int = 65535
    failed: frozenset[Hashable] = frozenset()  # kernels that did not compile, which planning passes over

    def baseline(self) -> "DeviceProfile":
        """The same device without optional features, within WebGPU's default workgroup limits."""
        return replace(
            self,
            f16=False,
            int8_dot=False,
            subgroups=False,
            matrix=None,
            int8_matrix=None,
            threads=min(self.threads, 256),
            workgroup_bytes=min(self.workgroup_bytes, 16384),
        )

    @property
    def full_grid(self) -> int:
        """The workgroups that count as one for each core. Grids come in round numbers, so 128 fill 132."""
        return self.cores // 8 * 8 or self.cores

    @property
    def features(self) -> list[str]:
        present = (self.f16, self.subgroups, self.int8_dot, self.matrix)
        return [name for name, value in zip(OPTIONAL, present) if value]


def within(limits: Mapping[str, int], cpu: bool) -> DeviceProfile:
    """Returns the profile of a device with these limits and no optional feature."""
    # Below 2 GiB, so that byte offsets fit a signed 32-bit integer, which some drivers use.
    binding = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**31 - 1)
    return DeviceProfile(
        cpu=cpu,
        threads=min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]),
        workgroup_bytes=limits["max-compute-workgroup-storage-size"],
        storage_buffers=limits["max-storage-buffers-per-shader-stage"],
        binding_bytes=binding // 16 * 16,
        grid=limits["max-compute-workgroups-per-dimension"],
    )


def lowered(offered: Mapping[str, int], wanted: Mapping[str, int]) -> dict[str, int]:
    """The limits that a user asked for, by wgpu-py's names. One above the adapter's is held to it."""
    limits = {}
    for given, value in wanted.items():
        name = str(given).replace("_", "-")
        if not name.startswith("max-") or name not in offered:
            known = ", ".join(name for name in offered if "compute" in name or "buffer" in name)
            raise DeviceError(f"unknown limit {given!r}; those that matter here are among {known}")
        if not isinstance(value, int) or value < 1:
            raise DeviceError(f"limit {given!r} must be a positive integer, got {value!r}")
        limits[name] = min(value, offered[name])
    return limits


def disabled(names: Iterable[str] | str) -> set[str]:
    """The features to go without, with those that depend on them."""
    off = {names} if isinstance(names, str) else set(names)
    if unknown := off - set(OPTIONAL):
        raise DeviceError(
            f"cannot disable {sorted(unknown)}; the optional features are {', '.join(OPTIONAL)}"
        )
    return off | {"matrix"} if off & {"f16", "subgroups"} else off


def features_to_request(offered: Iterable[str], off: set[str]) -> list[str]:
    return [name for name in offered if name in _FEATURES and _FEATURES[name] not in off]


def matrix_shapes(
    features: Collection[str], configs: Iterable[Mapping[str, Any]], sums: str = "f32"
) -> list[MatrixUnits]:
    """Returns the shapes with such sums that the kernels can use: f16 before f32, and the largest first."""
    if not {"shader-f16", "chromium-experimental-subgroup-matrix"} <= set(features):
        return []
    shapes = {
        MatrixUnits(each["m"], each["n"], each["k"], each["max_subgroup_size"], each["component_type"])
        for each in configs
        if each["result_component_type"] == sums
        and each["k"] in _DEPTHS.get(each["component_type"], ())
        and {each["m"], each["n"]} <= {8, 16}
    }
    return sorted(shapes, key=lambda units: (units.dtype == "f16", units), reverse=True)
