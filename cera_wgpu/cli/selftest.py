"""Check the kernels that this device gets against NumPy, and print a table for a bug report."""

import argparse
import time
from logging.handlers import BufferingHandler

from cera_wgpu.cli.info import describe
from cera_wgpu.runtime.pipelines import logger
from cera_wgpu.selftest.cases import cases
from cera_wgpu.selftest.run import run, table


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
        outcomes = run(chosen, device)
    finally:
        logger.removeHandler(fallbacks)

    print(table(outcomes), "\nEach cell is the worst relative error against float64.\n", sep="\n")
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
