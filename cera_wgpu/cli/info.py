"""Show the adapters, and the chosen one's features, limits and route."""

import argparse
import importlib.util
import platform
import textwrap
from collections.abc import Iterator
from importlib.metadata import version

from cera_wgpu.runtime.adapters import adapters
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.folder import cache_folder

_ROUTES = {
    "unchecked": "naga without its bounds checks and loop counters",
    "spirv": "Tint's SPIR-V, passed to Vulkan without naga",
    "naga": "naga with its bounds checks and loop counters",
    "dawn": "Dawn in place of wgpu",
}
_DEFAULTS = {
    "unchecked": "it is the first choice, and this wgpu has it",
    "spirv": "this wgpu lacks the unchecked route, and passthrough works",
    "naga": "this wgpu lacks the unchecked route, and passthrough is not available",
    "dawn": "it gives this adapter matrix units",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has only the device's options."""


def main(args: argparse.Namespace) -> None:
    for index, adapter in enumerate(adapters()):  # first, since it helps most when no device opens
        print(
            _field("" if index else "Adapters", f"{index}: {adapter.name}, {adapter.backend}, {adapter.kind}")
        )
    device = args.open_device()
    print(f"\n{describe(device)}\n{_field('Cache', str(cache_folder()))}")
    for note in _notes(device):
        print(f"\n{textwrap.fill(note, 100, break_on_hyphens=False)}")


def describe(device: Device) -> str:
    """What a bug report needs to say about the machine."""
    adapter, able = device.adapter, device.profile
    runtime = device.stream.backend.package
    features = [
        f"matrix ({'x'.join(map(str, able.matrix[:3]))}, {able.matrix.dtype})"
        if name == "matrix" and able.matrix
        else name
        for name in able.features
    ]
    sizes = " to ".join(map(str, dict.fromkeys(able.subgroup_sizes)))
    reason = "it was asked for" if device.route_was_named else _DEFAULTS[device.route]
    fields = {
        "Device": f"{adapter.name}, {adapter.backend}, {adapter.kind}",
        "Driver": adapter.driver or "not reported",
        "Software": f"cera-wgpu {version('cera-wgpu')}, {runtime.__name__} {runtime.__version__}, "
        f"Python {platform.python_version()}, {platform.system()} {platform.machine()}",
        "Route": f"{device.route}: {_ROUTES[device.route]}\nchosen because {reason}; "
        f"usable here: {', '.join(device.usable_routes)}",
        "Profile": f"{able.family} family, {able.cores} cores with {able.shared_bytes} shared bytes each\n"
        f"subgroups of {sizes}" + f", a budget of {able.registers} registers a thread" * bool(able.registers),
        "Features": ", ".join(features) or "none of the optional ones",
        "Limits": f"{able.threads} threads and {able.workgroup_bytes} bytes a workgroup, "
        f"{able.grid} workgroups an axis\n"
        f"{able.storage_buffers} storage buffers, {able.binding_bytes / 2**20:.0f} MiB a binding",
    }
    return "\n".join(_field(name, text) for name, text in fields.items())


def _field(name: str, text: str) -> str:
    return name.ljust(10) + text.replace("\n", "\n" + " " * 10)


def _notes(device: Device) -> Iterator[str]:
    if device.adapter.kind == "cpu":
        yield (
            "This adapter is a CPU acting as a GPU: results are right, but slow. "
            "If the machine has a GPU, install its driver."
        )
    elif hint := dawn_hint(device):
        yield hint
    if device.route == "naga" and not device.route_was_named:
        yield "wgpu 0.32 and later have the unchecked route, which is faster: pip install --upgrade wgpu"


def dawn_hint(device: Device) -> str | None:
    """One line, where the dawn extra would make a model's prompts faster and is not installed."""
    if device.route_was_named or device.adapter.kind == "cpu" or importlib.util.find_spec("wgpudawn"):
        return None
    if not _may_have_matrix_units(device):
        return None
    return "This GPU's matrix units would read prompts faster: pip install 'cera-wgpu[dawn]'"


def _may_have_matrix_units(device: Device) -> bool:
    """wgpu lists them on Vulkan and Metal, though it cannot use them."""
    return any("cooperative-matrix" in name for name in device.stream.device.adapter.features)
