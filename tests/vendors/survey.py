"""Compiles the benchmarks' kernels for one stand-in GPU, on wgpu and on Dawn, and prints one line.

It fails if a kernel spills or does not compile, or if one that decodes has fewer than 4 waves on AMD.
"""

import argparse
import os
import sys
from dataclasses import fields

from cera_wgpu.kernels.attention import Decode
from cera_wgpu.kernels.few_row import FewRow
from cera_wgpu.kernels.staged import Staged
from cera_wgpu.selftest.cases import cases
from vendors import models
from vendors.compiler import open_device, statistics

LEAST_WAVES = 4


def describe(kernel):
    values = ((field.name, getattr(kernel, field.name)) for field in fields(kernel))
    weights = [weight.format.name for weight in getattr(getattr(kernel, "form", None), "weights", ())]
    settings = [f"{name}={value}" for name, value in values if isinstance(value, int | str) and value]
    return " ".join([kernel.variant, *weights, "x".join(map(str, kernel.tile)), *settings])


def fault(kernel, figures):
    if "error" in figures:
        return f"does not compile: {figures['error']}"
    if figures["spills"] or figures.get("scratch"):
        return f"spills {figures['spills']} registers, to {figures.get('scratch', 'some')} bytes"
    if isinstance(kernel, FewRow | Decode) and figures.get("waves", LEAST_WAVES) < LEAST_WAVES:
        return f"has {figures['waves']} waves"
    return None


def instructions_a_multiply_add(kernel, figures):
    """Of a matmul's main loop, counting what one thread does in one trip."""
    if not isinstance(kernel, FewRow | Staged) or not figures.get("loop"):
        return ""
    (m, n, k), trips = kernel.tile, getattr(kernel, "prefetch", 1)
    return f"{figures['loop'] * kernel.threads / (m * n * k * trips * len(kernel.form.weights)):.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpu")
    parser.add_argument("--quick", action="store_true", help="three models, on the default route")
    parser.add_argument("--selftest", action="store_true", help="also the kernels that selftest reaches")
    parser.add_argument("--verbose", action="store_true", help="a line for each kernel")
    args = parser.parse_args()
    summaries, faults = [], []
    for route in ["fastest"] if args.quick else ["unchecked", "dawn"]:
        device, before = open_device(route), len(faults)
        kernels = models.planned(device.profile, args.quick)
        for case in cases(device, [], full=False) if args.selftest else []:
            planned = case.planned(device).kernels
            kernels = {kernel: f"{case.row} {case.label}" for kernel, _ in planned} | kernels
        for kernel, use in kernels.items():
            figures, name = statistics(device, kernel), f"{device.route}: {describe(kernel)}"
            if args.verbose:
                print(f"  {name} {figures} {instructions_a_multiply_add(kernel, figures)} {use}")
            if reason := fault(kernel, figures):
                faults.append(f"  {name}, of {use}, {reason}")
        units = device.profile.matrix
        matrix = f" (matrix units {units.m}x{units.n}x{units.k})" if units else ""
        summaries.append(f"{device.route}{matrix}: {len(faults) - before} of {len(kernels)} kernels fail")
    print(f"{args.gpu:14}{device.adapter.name}; {'; '.join(summaries)}", *faults, sep="\n", flush=True)
    sys.stderr.flush()
    os._exit(bool(faults))  # a stand-in never finishes the work that closing a device waits for


if __name__ == "__main__":
    main()
