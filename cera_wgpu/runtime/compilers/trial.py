"""Builds a user's SPIR-V in a child process first: naga and drivers abort on some malformed modules."""

import os
import pickle
import subprocess
import sys
from collections.abc import Mapping

from cera_wgpu.errors import CompileError
from cera_wgpu.runtime.compilers import shader_cache
from cera_wgpu.runtime.routes import Route
from cera_wgpu.runtime.source import Source

SECONDS = 300


def require_survival(source: Source, route: Route, device: Mapping[str, str], versions: str) -> None:
    """`device` holds the arguments of a Device like the caller's. A pass is remembered on disk."""

    def attempt() -> bytes:
        try:
            child = subprocess.run(
                [sys.executable, "-P", "-m", "cera_wgpu.runtime.compilers.trial_child"],
                input=pickle.dumps((source, route, device)),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "RUST_BACKTRACE": "0"},
                capture_output=True,
                timeout=SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise CompileError(f"a trial of the SPIR-V in another process did not finish: {error}") from None
        if child.returncode:
            said = (child.stdout or child.stderr).decode(errors="replace").strip()[-2000:]
            raise CompileError(
                f"the SPIR-V failed a trial in another process (status {child.returncode}). {said}"
            )
        return b""

    shader_cache.cached((source, route, device, versions), attempt)
