"""Running the cases, and the table of their outcomes."""

from dataclasses import dataclass
from math import inf

import numpy as np
from tqdm import tqdm

from cera_wgpu.errors import Error
from cera_wgpu.ops.explain import explain
from cera_wgpu.runtime.device import Device
from cera_wgpu.selftest.cases import COLUMNS
from cera_wgpu.selftest.survey import Case, Inputs

AHEAD = 32  # cases whose kernels are compiled in the background


@dataclass(frozen=True)
class Outcome:
    case: Case
    error: float
    detail: str = ""  # of a failure

    @property
    def passed(self) -> bool:
        return self.error <= self.case.bound


def run(cases: list[Case], device: Device) -> list[Outcome]:
    outcomes = []
    with tqdm(cases, unit="check", leave=False, disable=None) as progress:
        for done, case in enumerate(progress):
            coming = cases[done + AHEAD - 1 if done else 0 : done + AHEAD]
            device.pipelines.compile_ahead(kernel for later in coming for kernel in later.kernels)
            progress.set_description(f"{case.row:10}")
            outcomes.append(_check(case, device))
    return outcomes


def _check(case: Case, device: Device) -> Outcome:
    try:
        call, error_of = case.prepare(Inputs(device, case.row + case.label))
        error = error_of(np.asarray(call()))
        if error <= case.bound:
            return Outcome(case, error)
        kernels = "; ".join(map(str, explain(call)))
    except Error as failure:
        return Outcome(case, inf, str(failure))
    return Outcome(case, error, f"error {error:.1e}, over {case.bound:.0e}, from {kernels}")


def table(outcomes: list[Outcome]) -> str:
    """Returns each cell's worst error, as a Markdown table."""

    def cell(row: str, column: str) -> str:
        found = [outcome for outcome in outcomes if (outcome.case.row, outcome.case.column) == (row, column)]
        if not all(outcome.passed for outcome in found):
            return "FAILED"
        return f"{max(outcome.error for outcome in found):.0e}".replace("0e+00", "0") if found else ""

    rows = dict.fromkeys(outcome.case.row for outcome in outcomes)
    return markdown([["", *COLUMNS], *([row, *(cell(row, column) for column in COLUMNS)] for row in rows)])


def markdown(lines: list[list[str]]) -> str:
    """Returns a table whose first line is its head."""
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
