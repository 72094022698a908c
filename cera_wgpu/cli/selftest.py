"""Check the kernels that this device gets against NumPy, and print a table for a bug report."""

import argparse
import time
from dataclasses import fields
from logging.handlers import BufferingHandler
from pathlib import Path

from cera_wgpu.cli.info import describe
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.pipelines import logger
from cera_wgpu.selftest.cases import cases
from cera_wgpu.selftest.run import run, table
from cera_wgpu.selftest.speeds import speeds
from cera_wgpu.selftest.survey import Case


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="only these rows of the table, such as q4_k or conv2d")
    add("--full", action="store_true", help="every kernel in every format, which takes many times as long")
    add("--report", type=Path, metavar="FILE", help="also measure speeds for a minute, and save it all here")


def main(args: argparse.Namespace) -> int:
    device = args.open_device()
    chosen = cases(device, args.rows, args.full)
    if args.report:  # so that a wrong path fails before the wait, and an old report lasts until the new one
        args.report.open("a").close()
    print(describe(device), end="\n\n", flush=True)
    results, passed = _checked(chosen, device)
    print(results, flush=True)
    if args.report:
        profile = ", ".join(
            f"{field.name}={getattr(device.profile, field.name)}"
            for field in fields(device.profile)
            if field.name != "failed"
        )
        # The checks are saved first, since a driver may not survive the speeds.
        with args.report.open("w", encoding="utf-8") as report:
            print(
                f"```\n{describe(device)}\n```", f"`{profile}`", results, sep="\n\n", file=report, flush=True
            )
            print("\nMeasuring speeds, for up to a minute.", flush=True)
            print(measured := speeds(device))
            print(f"\n{measured}", file=report)
        print(f"\nThe report is in {args.report}. It holds nothing personal, and was sent nowhere.")
    return int(not passed)


def _checked(chosen: list[Case], device: Device) -> tuple[str, bool]:
    """Returns the table with its failures, and whether all passed."""
    start, fallbacks = time.monotonic(), BufferingHandler(capacity=1 << 20)
    fallbacks.addFilter(lambda record: record.module != "stored")  # whose warnings name the user's folders
    logger.addHandler(fallbacks)
    try:
        outcomes = run(chosen, device)
    finally:
        logger.removeHandler(fallbacks)

    failures = [outcome for outcome in outcomes if not outcome.passed]
    lines = [
        table(outcomes),
        "\nEach cell is the worst relative error against float64.\n",
        *(f"FAILED {failure.case.row}, {failure.case.label}: {failure.detail}" for failure in failures),
        *(f"Warning: {record.getMessage()}" for record in fallbacks.buffer),
        f"{len(outcomes) - len(failures)} of {len(outcomes)} checks passed, "
        f"with {device.pipelines.misses} kernels, in {time.monotonic() - start:.0f} s.",
    ]
    return "\n".join(lines), not failures
