"""The table of measured choices, which overrides the defaults, and its file in the user's cache folder."""

import hashlib
import json
import weakref
from collections.abc import Mapping
from functools import cache
from importlib import resources
from typing import Any

from cera_wgpu.planning.attention_defaults import AttentionProblem
from cera_wgpu.planning.attention_space import AttentionSpace
from cera_wgpu.planning.matmul_space import MatmulSpace
from cera_wgpu.planning.problem import Choice, Problem
from cera_wgpu.planning.space import AnyChoice, Space
from cera_wgpu.runtime.capabilities import DeviceProfile
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.folder import cache_folder, write_atomically
from cera_wgpu.runtime.pipelines import logger

VERSION = 2
_SPACES: dict[type, type[Space[Any]]] = {Problem: MatmulSpace, AttentionProblem: AttentionSpace}
_SETTINGS = {kind: values for space in _SPACES.values() for kind, values in space.settings.items()}
_KERNELS = {kernel.__name__: kernel for kernel in _SETTINGS}
_tables: "weakref.WeakKeyDictionary[Device, Table]" = weakref.WeakKeyDictionary()


def table(device: Device) -> "Table":
    if device not in _tables:
        _tables[device] = Table(device)
    return _tables[device]


def space_of(problem: object, device: DeviceProfile) -> Space[Any]:
    return _SPACES[type(problem)](problem, device)


def settings_of(choice: AnyChoice) -> dict[str, Any]:
    return {name: getattr(choice.kernel, name) for name in _SETTINGS[type(choice.kernel)]}


@cache
def _templates_hash() -> str:
    digest = hashlib.sha256()
    for folder in sorted(resources.files("cera_wgpu_templates").iterdir(), key=lambda entry: entry.name):
        for file in sorted(folder.iterdir(), key=lambda entry: entry.name) if folder.is_dir() else ():
            if file.name.endswith(".wgsl"):
                digest.update(file.read_bytes())
    return digest.hexdigest()


class Table:
    """Whatever could change a measurement is in the file's name, so stale results are never read."""

    def __init__(self, device: Device) -> None:
        self.routes = (device.route,) if device.route_was_named else device.usable_routes
        runtime, limits = device.stream.backend.package, device.profile
        self._basis = {
            "version": VERSION,
            "adapter": device.adapter.name,
            "backend": device.adapter.backend,
            "driver": device.adapter.driver,
            "runtime": f"{runtime.__name__} {runtime.__version__}",
            "templates": _templates_hash(),
            "routes": list(self.routes),
            "features": limits.features,
            "workgroup": [limits.threads, limits.workgroup_bytes],
        }
        digest = hashlib.sha256(json.dumps(self._basis).encode()).hexdigest()
        self.path = cache_folder() / "tuned" / f"{digest[:24]}.json"
        self._entries = self._read()

    def _read(self) -> dict[str, Any]:
        try:
            content = json.loads(self.path.read_bytes())
            if any(content[key] != value for key, value in self._basis.items()):
                raise ValueError("it is of another version, or for another device")
            return {name: self._checked(entry) for name, entry in content["choices"].items()}
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            logger.warning("ignoring the tuning results in %s: %r", self.path, error)
            return {}

    def _checked(self, entry: Any) -> dict[str, Any]:
        """The entry with our own values in place of the file's, since settings end up in WGSL."""
        allowed = _SETTINGS[_KERNELS[entry["kernel"]]]
        settings = {name: values[values.index(entry["settings"][name])] for name, values in allowed.items()}
        if type(entry["splits"]) is not int or entry["splits"] < 1 or entry["route"] not in self.routes:
            raise ValueError(f"bad splits or route in {entry}")
        return {
            "kernel": entry["kernel"],
            "settings": settings,
            "splits": entry["splits"],
            "route": entry["route"],
        }

    def choose(self, problem: object, device: DeviceProfile) -> AnyChoice | None:
        """Returns the stored choice, if there is one that suits the problem."""
        space = space_of(problem, device)
        if not (entry := self._entries.get(space.name)) or _KERNELS[entry["kernel"]] not in space.settings:
            return None
        kernel = space.build(_KERNELS[entry["kernel"]], entry["settings"])
        return space.allowed(Choice(kernel, entry["splits"], entry["route"]))

    def store(self, choices: Mapping[str, AnyChoice | None]) -> bool:
        """None restores the default. False if the file cannot be written, when only this process gains."""
        entries = self._entries | self._read()  # another process may have tuned meanwhile
        for name, choice in choices.items():
            entries.pop(name, None)
            if choice:
                entries[name] = {
                    "kernel": type(choice.kernel).__name__,
                    "settings": settings_of(choice),
                    "splits": choice.splits,
                    "route": choice.route or self.routes[0],
                }
        self._entries = entries
        try:
            write_atomically(self.path, json.dumps(self._basis | {"choices": entries}, indent=1).encode())
        except OSError as error:
            logger.warning("cannot store the tuning results, so they end with this process: %s", error)
            return False
        return True
