"""Check the kernels that this device gets against NumPy, and print a table for a bug report."""

import argparse
import time
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from math import inf

import numpy as np
from tqdm import tqdm

from cera_wgpu.cli.info import describe
from cera_wgpu.cli.selftest_cases import COLUMNS, cases
from cera_wgpu.cli.selftest_survey import Case, Inputs
from cera_wgpu.errors import Error
from cera_wgpu.ops.explain import explain
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.pipelines import logger

AHEAD = 32  # cases whose kernels are compiled in the background


@dataclass(frozen=True)
class _Outcome:
    case: Case
    error: float
    detail: str = ""  # of a failure

    @property
    def passed(self) -> bool:
        return self.error <= self.case.bound


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="only these rows of the table, such as q4_k or conv2d")
    add("--full", action="store_true", help="every kernel in every format, which takes many times as long")


def main(args: argparse.Namespace) -> int:
    device, start = args.open_device(), time.monotonic()
    chosen = cases(device, args.rows, args.full)
    print(describe(device), end="\n\n", flush=True)
    fallbacks = BufferingHandler(capacity=1 << 20)
    logger.addHandler(fallbacks)
    try:
        with tqdm(chosen, unit="check", leave=False, disable=None) as progress:
            outcomes = []
            for done, case in enumerate(progress):
                coming = chosen[done + AHEAD - 1 if done else 0 : done + AHEAD]
                device.pipelines._compile_ahead(kernel for later in coming for kernel in later.kernels)
                progress.set_description(f"{case.row:10}")
                outcomes.append(_check(case, device))
    finally:
        logger.removeHandler(fallbacks)

    print(_table(outcomes), "\nEach cell is the worst relative error against float64.\n", sep="\n")
    failures = [outcome for outcome in outcomes if not outcome.passed]
    for failure in failures:
        print(f"FAILED {failure.case.row}, {failure.case.label}: {failure.detail}")
    for record in fallbacks.buffer:
        print("Warning:", record.getMessage())
    print(
        f"{len(outcomes) - len(failures)} of {len(outcomes)} checks passed, "
        f"with {device.pipelines.misses} kernels, in {time.monotonic() - start:.0f} s."
    )
    return int(bool(failures))


def _check(case: Case, device: Device) -> _Outcome:
    try:
        call, error_of = case.prepare(Inputs(device, case.row + case.label))
        error = error_of(np.asarray(call()))
        if error <= case.bound:
            return _Outcome(case, error)
        kernels = "; ".join(map(str, explain(call)))
    except Error as failure:
        return _Outcome(case, inf, str(failure))
    return _Outcome(case, error, f"error {error:.1e}, over {case.bound:.0e}, from {kernels}")


def _table(outcomes: list[_Outcome]) -> str:
    """In Markdown."""

    def cell(row: str, column: str) -> str:
        found = [outcome for outcome in outcomes if (outcome.case.row, outcome.case.column) == (row, column)]
        if not all(outcome.passed for outcome in found):
            return "FAILED"
        return f"{max(outcome.error for outcome in found):.0e}".replace("0e+00", "0") if found else ""

    rows = dict.fromkeys(outcome.case.row for outcome in outcomes)
    lines = [["", *COLUMNS], *([row, *(cell(row, column) for column in COLUMNS)] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
