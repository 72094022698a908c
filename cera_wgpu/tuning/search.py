"""Finding the matmuls and attentions of a call, and sharing a time budget among their searches."""

import time
from collections.abc import Callable
from math import inf
from numbers import Real
from typing import Any

from cera_wgpu.errors import DeviceError, FormatError
from cera_wgpu.ops.launch import forcing
from cera_wgpu.planning import stored
from cera_wgpu.planning.space import Space
from cera_wgpu.runtime.capabilities import DeviceProfile
from cera_wgpu.runtime.device import Device, opened
from cera_wgpu.runtime.executor import recorder
from cera_wgpu.runtime.progress import progress_bar
from cera_wgpu.runtime.recording import Recording
from cera_wgpu.tuning.climb import Climb
from cera_wgpu.tuning.report import Report, Result


def tune(
    op: Callable[..., object], /, *args: Any, seconds: float = 30.0, progress: bool = True, **kwargs: Any
) -> Report:
    """Finds and stores the fastest kernels for `op(*args, **kwargs)`, and returns a report.

    It covers the call's matmuls, convolutions and attention. The call is traced, not run. Candidates work on
    random operands of the same shapes and formats.
    """
    check_seconds(seconds)
    if recorder.get():
        raise DeviceError("tune cannot be used inside compile, explain or tune")
    start, report = time.perf_counter(), Report()
    device, spaces = spaces_of(lambda: op(*args, **kwargs))
    if not device:
        return report
    layout = "{l_bar}{bar}| {n:.0f}/{total:.0f} s"
    with progress_bar(total=seconds, hidden=not progress, bar_format=layout) as bar:

        def tick() -> None:
            bar.update(min(time.perf_counter() - start, seconds) - bar.n)

        for done, (name, space) in enumerate(spaces.items()):
            now = time.perf_counter()
            if done and now > start + seconds:
                report.append(Result(name))
                continue
            bar.set_description(f"tuning {done + 1}/{len(spaces)}")
            climb = Climb(space, device, now + (start + seconds - now) / (len(spaces) - done), tick)
            winner = climb.run()
            report.append(climb.result)
            del climb  # and its weights, before the next are made
            with device.stream.lock:
                stored.table(device).store({name: winner})
                device.executor.programs.clear()
        bar.update(seconds - bar.n)
    return report


def check_seconds(seconds: object) -> None:
    if not isinstance(seconds, Real) or not 0 < float(seconds) < inf:
        raise FormatError(f"seconds must be a positive, finite number, got {seconds!r}")


def spaces_of(call: Callable[[], object]) -> tuple[Device | None, dict[str, Space[Any]]]:
    """Traces a call. Returns its device, and the Space of each of its matmuls and attentions by name."""
    spaces: dict[str, Space[Any]] = {}

    def note(problem: object, device: DeviceProfile) -> None:
        if next((space := stored.space_of(problem, device)).seeds(), None):
            spaces.setdefault(space.name, space)

    recording = Recording(memoizes=False)
    with recording.active(), forcing(note):
        call()
    devices = (device for device in opened if spaces and device.executor is recording.executor)
    return next(devices, None), spaces
