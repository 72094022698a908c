"""WGSL to SPIR-V with Tint."""

from collections.abc import Mapping
from typing import Any

from cera_wgpu.errors import CompileError
from cera_wgpu.runtime.source import Source

ENTRY = "dawn_entry_point"


class Compiler:
    def __init__(self, adapter: Mapping[str, Any]) -> None:
        self._adapter = adapter

    def compile(self, source: Source) -> bytes:
        raise CompileError("Tint is not connected")
