"""Quantized matrix kernels for any GPU."""

import argparse
import os
import sys
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version

from cera_wgpu.cli import bench, info, inspecting, listing, pull, quantize, rm, run, selftest, serve, tune
from cera_wgpu.cli.parser import Parser
from cera_wgpu.errors import Error, FormatError
from cera_wgpu.runtime.adapters import BACKENDS, index_or_name
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.routes import FASTEST, ROUTES

# Each module has `add_arguments(parser)`, and `main(args)`, which gives the exit status or None.
_COMMANDS = {
    "run": run,
    "serve": serve,
    "inspect": inspecting,
    "pull": pull,
    "list": listing,
    "rm": rm,
    "quantize": quantize,
    "info": info,
    "selftest": selftest,
    "bench": bench,
    "tune": tune,
}
_NEED_NO_DEVICE = pull, listing, rm


def _parsed(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(prog="cera-wgpu", description=__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('cera-wgpu')}")
    parser.set_defaults(adapter=[], backend=None, route=None)
    _add_device_options(parser)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = str(module.__doc__).partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        if module not in _NEED_NO_DEVICE:
            _add_device_options(command)
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        commands.choices[args.command].refuse(unknown)
    return args


def _add_device_options(parser: argparse.ArgumentParser) -> None:
    # Without defaults, so that a subcommand does not undo an option that came before it.
    add = parser.add_argument_group("device", argument_default=argparse.SUPPRESS).add_argument
    add(
        "--adapter",
        type=index_or_name,
        action="append",
        help="an index from `cera-wgpu info`, or part of a name; repeat it to spread a model over several",
    )
    add("--backend", choices=list(dict.fromkeys(BACKENDS.values())), help="default: the adapter's best")
    add(
        "--route",
        choices=[*ROUTES, FASTEST],
        help="how kernels are compiled (default: fastest)",
    )


def main(argv: Sequence[str] | None = None) -> int:
    args = _parsed(argv)

    @cache
    def open_devices() -> list[Device]:
        return [Device(adapter, backend=args.backend, route=args.route) for adapter in args.adapter or [None]]

    def open_device() -> Device:
        if args.adapter[1:]:
            raise FormatError("only a model can be spread over several adapters, so give --adapter once")
        return open_devices()[0]

    args.open_device, args.open_devices = open_device, open_devices
    try:
        status = _COMMANDS[args.command].main(args)
        print(end="", flush=True)  # which also takes a closed stdout
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has gone, as `head` does, and Python flushes once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, OSError) as error:
        print("cera-wgpu:", *str(error).split(), file=sys.stderr)
        return 1
    return status or 0
