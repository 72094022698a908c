"""Listing the machine's adapters, and choosing one."""

import logging
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from cera_wgpu.errors import DeviceError
from cera_wgpu.runtime import backend as backends
from cera_wgpu.runtime import capabilities

BACKENDS = {"Vulkan": "vulkan", "Metal": "metal", "D3D12": "dx12", "OpenGL": "opengl", "OpenGLES": "opengl"}
_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "Unknown": "unknown", "CPU": "cpu"}
_ADVICE = {
    "linux": "Install a Vulkan driver: your GPU vendor's, or Mesa's, which also runs on the CPU "
    "(apt install mesa-vulkan-drivers libvulkan1, or dnf install mesa-vulkan-drivers).",
    "win32": "Install your GPU vendor's driver, with DirectX 12 or Vulkan.",
    "darwin": "Metal comes with macOS 10.13 and later; a virtual machine needs GPU access turned on.",
}
FORKED = (
    "a GPU driver cannot be used in a process that was forked after the driver was loaded; "
    "start workers with multiprocessing's 'spawn' method"
)
_lock = threading.Lock()
_owner: list[int] = []  # the process that loaded the drivers


@dataclass(frozen=True)
class Adapter:
    """A GPU, or a CPU that acts as one, behind one back end."""

    name: str
    backend: str  # vulkan, metal, dx12 or opengl
    kind: str  # discrete, integrated, cpu or unknown
    driver: str


def adapters() -> list[Adapter]:
    """Returns this machine's adapters, the best first. `Device` takes an index into this list."""
    return [adapter for adapter, _ in _offered(dawn=False)]


def index_or_name(text: str) -> int | str:
    """The adapter that a command line or the environment names. 4090 is a name."""
    return int(text) if text.isdecimal() and len(text) < 3 else text


def _offered(dawn: bool) -> list[tuple[Adapter, Any]]:
    if _owner and _owner != [os.getpid()]:
        raise DeviceError(FORKED)
    with _lock:
        _owner[:] = [os.getpid()]
        return _enumerate(dawn) if dawn else _enumerated()  # an adapter of Dawn's opens only one device


@cache
def _enumerated() -> list[tuple[Adapter, Any]]:
    return _enumerate(dawn=False)


def _enumerate(dawn: bool) -> list[tuple[Adapter, Any]]:
    backend = backends.load(dawn)
    logger = logging.getLogger(backend.package.__name__)

    def mute(record: logging.LogRecord) -> bool:  # each back end that the machine lacks logs a complaint
        return False

    logger.addFilter(mute)
    try:
        with _stderr_to_log() if dawn else nullcontext():
            handles = backend.adapters()
    finally:
        logger.removeFilter(mute)
    found = [
        (_describe(handle.info), handle) for handle in handles if handle.info["backend_type"] in BACKENDS
    ]
    return sorted(found, key=lambda entry: _rank(entry[0]))


@contextmanager
def _stderr_to_log() -> Iterator[None]:
    """Dawn prints what it thinks of each driver, from C++, and has no setting against it."""

    def log() -> None:
        said.seek(0)
        logging.getLogger("cera_wgpu").debug("Dawn printed: %s", said.read().decode(errors="replace"))

    with ExitStack() as undo:
        with suppress(OSError):  # there is no stderr, or nowhere to put the file
            undo.callback(os.close, terminal := os.dup(2))
            said = undo.enter_context(tempfile.TemporaryFile())
            undo.callback(log)
            undo.callback(os.dup2, terminal, 2)
            os.dup2(said.fileno(), 2)
        yield


def _describe(info: Any) -> Adapter:
    kind = _KINDS.get(info["adapter_type"], "unknown")
    return Adapter(info["device"], BACKENDS[info["backend_type"]], kind, info["description"])


def _rank(adapter: Adapter) -> tuple[int, int]:
    return list(_KINDS.values()).index(adapter.kind), list(BACKENDS.values()).index(adapter.backend)


def choose(wanted: int | str | None, backend: str | None, dawn: bool) -> tuple[Adapter, Any]:
    """The best adapter that matches, and wgpu's handle of it."""
    if backend is not None and backend not in BACKENDS.values():
        raise DeviceError(f"unknown back end {backend!r}; the back ends are vulkan, metal, dx12 and opengl")
    offered = _offered(dawn)
    if not offered:
        note = " The dawn route refuses older drivers, such as Mesa 22." if dawn else ""
        raise DeviceError(f"no GPU adapter found. {_ADVICE.get(sys.platform, _ADVICE['linux'])}{note}")
    matches = [entry for entry in offered if backend in (None, entry[0].backend)]
    if isinstance(wanted, str):
        matches = [entry for entry in matches if wanted.lower() in entry[0].name.lower()]
    elif wanted is not None:
        listed = _offered(dawn=False)
        if wanted not in range(len(listed)):
            matches = []
        elif dawn:  # which numbers its adapters in its own way
            named = listed[wanted][0]
            twins = [
                entry for entry in matches if (entry[0].name, entry[0].backend) == (named.name, named.backend)
            ]
            matches = twins[[adapter for adapter, _ in listed[:wanted]].count(named) :]
        else:
            matches = [entry for entry in matches if entry is listed[wanted]]
    if not matches:
        names = "; ".join(
            f"{i}: {adapter.name} ({adapter.backend})" for i, (adapter, _) in enumerate(offered)
        )
        raise DeviceError(f"no adapter matches adapter={wanted!r}, backend={backend!r}. There are {names}")
    return matches[0]


def with_matrix_units(wanted: int | str | None, backend: str | None) -> tuple[Adapter, Any]:
    """Returns the adapter that `choose` gives, as Dawn offers it. Raises unless that has matrix units."""
    adapter, handle = choose(wanted, backend, dawn=True)
    if not capabilities.matrix_shapes(handle.features, backends.load(True).matrix_configs(handle)):
        raise DeviceError(f"it finds no matrix units in {adapter.name}")
    # Dawn leaves out drivers that it refuses, so its best may be a lesser one. Nothing outranks a discrete
    # GPU, which saves loading wgpu to ask.
    if adapter.kind != "discrete":
        usual, _ = choose(wanted, backend, dawn=False)
        if (usual.name, usual.backend) != (adapter.name, adapter.backend):
            raise DeviceError(f"it refuses the driver of {usual.name}")
    return adapter, handle
