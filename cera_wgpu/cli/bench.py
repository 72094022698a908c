"""Measure the speed of quantized matmuls, or of a model."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import mean, median, stdev

from cera_wgpu import llm
from cera_wgpu.cli.loading import generating
from cera_wgpu.errors import DeviceError, FormatError, ShapeError
from cera_wgpu.formats.table import lookup
from cera_wgpu.llm.speed import decode_rate, prompt_rate
from cera_wgpu.runtime.device import Device
from cera_wgpu.tuning.chain import Chain
from cera_wgpu.tuning.reference import BOUNDS

WARM_UP = 1.0  # seconds, in which a GPU raises its clocks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_matmul_arguments(parser)
    add = parser.add_argument
    add("--model", metavar="SOURCE", help="report a model's tokens/s instead, as llama-bench does")
    add("-p", "--prompt-tokens", type=int, default=512, metavar="N", help="with --model (default: 512)")
    add("-n", "--new-tokens", type=int, default=128, metavar="N", help="with --model (default: 128)")
    add("-r", "--repetitions", type=int, default=5, metavar="N", help="default: 5")


def add_matmul_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dtype", action="append", help="may be repeated (default: q4_0, q8_0, q4_k and q6_k)")
    add("--rows", action="append", type=int, metavar="M", help="may be repeated (default: 1, 8, 64 and 512)")
    add("--precision", choices=("fast", "exact"), default="fast", help="default: fast")
    add("--quantize", metavar="DTYPE", help="quantize a model's float weights while loading")


def chains(args: argparse.Namespace, device: Device) -> list[Chain]:
    """An 8B model's feed-forward shapes, or smaller ones on a CPU."""
    if args.quantize:
        raise FormatError("--quantize is for a model; --dtype chooses the format of random weights")
    cpu = device.adapter.kind == "cpu"
    dtypes = [lookup(dtype).name for dtype in args.dtype or ("q4_0", "q8_0", "q4_k", "q6_k")]
    rows = args.rows or (1, 8, 64, 512)[: 3 if cpu else 4]
    if "i32" in dtypes:
        raise FormatError("i32 is not a format for weights")
    if min(rows) < 1:
        raise ShapeError(f"--rows must be 1 or more, got {min(rows)}")
    return [Chain(dtype, m, 512, 1024, True) if cpu else Chain(dtype, m) for dtype in dtypes for m in rows]


def load_model(args: argparse.Namespace, context: int | None = None) -> llm.Model:
    if args.dtype or args.rows:
        raise FormatError("--dtype and --rows are for random weights, and do not go with a model")
    return generating(llm.load(args.model, args.quantize, context, args.precision, args.open_devices()))


def main(args: argparse.Namespace) -> None:
    for name in "prompt_tokens", "new_tokens", "repetitions":
        if getattr(args, name) < 1:
            raise ShapeError(f"--{name.replace('_', '-')} must be 1 or more, got {getattr(args, name)}")
    _model(args) if args.model else _matmuls(args)


def _warm_samples(measure: Callable[[], float], count: int, warm_up: float = WARM_UP) -> list[float]:
    measure()
    end = time.perf_counter() + warm_up
    while time.perf_counter() < end:
        measure()
    return [measure() for _ in range(count)]


def _seconds(run: Callable[[], object], device: Device) -> float:
    start = time.perf_counter()
    run()
    device.synchronize()
    return time.perf_counter() - start


def _matmuls(args: argparse.Namespace) -> None:
    device = args.open_device()
    cases = chains(args, device)
    shape = f"{cases[0].width} <-> {cases[0].hidden}"
    print(f"{device.adapter.name}, route {device.route}, precision {args.precision}, {shape} features")
    print(f"{'dtype':8}{'rows':>6}{'us':>12}{'GB/s':>10}{'TFLOP/s':>10}{'error':>10}")
    for chain in cases:
        run = chain.on(device, args.precision)
        times = _warm_samples(partial(_seconds, run, device), args.repetitions, 0 if chain.small else WARM_UP)
        seconds, error = median(times) / chain.length, chain.error([value.numpy() for value in run()])
        if error > BOUNDS[args.precision]:
            raise DeviceError(f"{chain.dtype} at {chain.m} rows is wrong by {error:.2g}; run selftest")
        rates = f"{chain.bytes / seconds / 1e9:10.1f}{chain.flops / seconds / 1e12:10.3f}"
        print(f"{chain.dtype:8}{chain.m:6}{seconds * 1e6:12.1f}{rates}{error:10.1e}", flush=True)


def _model(args: argparse.Namespace) -> None:
    model = load_model(args, max(args.prompt_tokens, args.new_tokens))
    device = model.device
    print(f"{device.adapter.name}, route {device.route}, precision {args.precision}")
    for name, test, tokens in ("pp", prompt_rate, args.prompt_tokens), ("tg", decode_rate, args.new_tokens):
        rates = _warm_samples(partial(test, model, tokens), args.repetitions)
        spread = f" +- {stdev(rates):.2f}" if len(rates) > 1 else ""
        print(f"{name}{tokens:<6}{mean(rates):12.2f}{spread} tokens/s", flush=True)
