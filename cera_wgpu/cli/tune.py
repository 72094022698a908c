"""Search for this device's fastest kernels, for a model or for the shapes of `bench`, and store them."""

import argparse

from cera_wgpu.cli.bench import add_matmul_arguments, chains, load_model
from cera_wgpu.ops.linear import linear
from cera_wgpu.planning import stored
from cera_wgpu.tensor import from_blocks
from cera_wgpu.tuning.search import check_seconds, tune


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a source, as for `run`")
    parser.add_argument("--seconds", type=float, default=60.0, help="the time to spend (default: 60)")
    add_matmul_arguments(parser)


def main(args: argparse.Namespace) -> None:
    check_seconds(args.seconds)
    if args.model:
        model = load_model(args)
        device, report = model.device, model.tune(seconds=args.seconds)
    else:
        device = args.open_device()
        cases = chains(args, device)

        def matmuls() -> None:
            for chain in cases:
                up, down = (from_blocks(w.blocks, chain.dtype, w.shape, device=device) for w in chain.weights)
                linear(linear(chain.x, up, precision=args.precision), down, precision=args.precision)

        report = tune(matmuls, seconds=args.seconds)
    print(report)
    if (path := stored.table(device).path).is_file():
        print("The results are in", path)
