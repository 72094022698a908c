"""The table of measured choices, which overrides the defaults."""

from cera_wgpu.planning.problem import Choice, Problem
from cera_wgpu.runtime.capabilities import Capabilities
from cera_wgpu.runtime.device import Device


class Table:
    def choose(self, problem: Problem, device: Capabilities) -> Choice | None:
        return None


def table(device: Device) -> Table:
    return Table()
