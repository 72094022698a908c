"""Each GPU family's sizes, for what its driver does not tell."""

import re
from typing import NamedTuple


class Family(NamedTuple):
    """The fields from `cores` on are those of a DeviceProfile."""

    name: str
    pattern: str  # found in the adapter's vendor or name
    cores: int
    registers: int
    shared_bytes: int
    subgroup_sizes: tuple[int, int]
    narrow: bool = False  # a subgroup's threads share its registers, so kernels ask for the smallest


FAMILIES = (
    # On NVIDIA's Vulkan driver, timings show that a core has only one workgroup's limit of shared memory.
    Family("NVIDIA", "nvidia|geforce|nvk", 48, 255, 48 << 10, (32, 32)),
    Family("AMD", r"\bamd\b|radeon", 32, 256, 64 << 10, (32, 64)),
    Family("Intel", "intel", 16, 128, 64 << 10, (8, 32), narrow=True),
    Family("Apple", "apple", 16, 128, 32 << 10, (32, 32)),
    Family("Qualcomm", "adreno|qualcomm", 6, 96, 32 << 10, (64, 128), narrow=True),
)
UNKNOWN = Family("unknown", "", 8, 64, 16 << 10, (4, 128), narrow=True)


def family_of(adapter: str) -> Family:
    return next(row for row in (*FAMILIES, UNKNOWN) if re.search(row.pattern, adapter, re.IGNORECASE))
