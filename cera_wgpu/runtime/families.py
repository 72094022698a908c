"""Each GPU family's sizes, for what its driver does not tell."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    """The defaults are cautious, and are those of an unknown GPU."""

    family: str = "unknown"
    subgroup_sizes: tuple[int, int] = (4, 128)  # the smallest and the largest
    cores: int = 8
    shared_bytes: int = 16 << 10  # of a core, for all the workgroups on it
    # Budgets for the estimates in planning/registers.py. With no `registers`, kernels are taken as they are.
    registers: int | None = 80  # of a thread
    core_registers: int = 20 << 10
    fragment_registers: int = 8  # of a thread, for one operand of a matrix unit
    decoding_threads: int = 0  # that a core needs to hide the wait for memory
    narrow: bool = False  # a subgroup's threads share its registers, so kernels ask for the smallest
    lockstep: bool = False  # a subgroup's accesses to shared memory keep their order without a barrier


# A pattern in the adapter's vendor or name, and the family.
# fmt: off
FAMILIES = (
    ("nvk", Sizes("NVIDIA on NVK", (32, 32), cores=48, shared_bytes=48 << 10,
                  registers=248, core_registers=64 << 10, fragment_registers=3)),
    # The defaults were timed on this driver. On WebGPU's one queue, it gives a core 48 KiB.
    ("nvidia|geforce", Sizes("NVIDIA", (32, 32), cores=48, shared_bytes=48 << 10, registers=None,
                             lockstep=True)),
    ("amd|radeon", Sizes("AMD RDNA", (32, 64), cores=32, shared_bytes=64 << 10,
                         registers=250, core_registers=96 << 10, fragment_registers=7, decoding_threads=256)),
    ("amd|radeon", Sizes("AMD GCN", (64, 64), cores=32, shared_bytes=64 << 10,
                         registers=140, core_registers=66 << 10, decoding_threads=1024)),
    ("intel", Sizes("Intel Xe", (8, 32), cores=16, shared_bytes=64 << 10,
                    registers=120, core_registers=64 << 10, fragment_registers=7, narrow=True)),
    ("intel", Sizes("Intel Xe2", (16, 32), cores=16, shared_bytes=128 << 10,
                    registers=120, core_registers=64 << 10, fragment_registers=4, narrow=True)),
    ("apple", Sizes("Apple", (32, 32), cores=16, shared_bytes=32 << 10,
                    registers=124, core_registers=48 << 10, fragment_registers=2)),
    ("adreno|qualcomm", Sizes("Adreno", (64, 128), cores=6, shared_bytes=32 << 10,
                              registers=124, core_registers=39 << 10, narrow=True)),
)
# fmt: on


def family_of(adapter: str, smallest_subgroup: int = 0) -> Sizes:
    """Among a vendor's families, the smallest subgroup tells which, if the driver has said."""
    found = [sizes for pattern, sizes in FAMILIES if re.search(pattern, adapter, re.IGNORECASE)] or [Sizes()]
    return next((sizes for sizes in found if sizes.subgroup_sizes[0] == smallest_subgroup), found[0])
