"""Elementwise operations, reductions, norms and ResNet-18, beside eager PyTorch on CUDA with TF32 off.

python benchmarks/tensor_ops.py [--megabytes 256] [--batch 32] [--image 224] [--json]

An operation's bandwidth counts each byte of its large operands and of its result once. Without CUDA,
PyTorch runs on the CPU, which checks the results but makes no fair comparison.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import cera_wgpu as cw

torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True
PEER = "cuda" if torch.cuda.is_available() else "cpu"
REPEATS = 48 if PEER == "cuda" else 1  # launches in a sample, which hide the wait at its end
LENGTHS = (4096, 100, 1001, 32000, 151936)  # of a row: usual, short, odd, and two vocabularies
BOUND = 1e-4  # of the relative error

Row = dict[str, Any]

# Ours and PyTorch's, of two matrices and a row; the passes over a matrix; and whether all lengths count.
OPERATIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any], int, bool]] = {
    "x + y": (lambda x, y, row: x + y, lambda x, y, row: x + y, 3, False),
    "gelu": (lambda x, y, row: cw.nn.gelu(x), lambda x, y, row: F.gelu(x), 2, False),
    "sin": (lambda x, y, row: cw.sin(x), lambda x, y, row: x.sin(), 2, False),
    "asinh": (lambda x, y, row: cw.asinh(x), lambda x, y, row: x.asinh(), 2, False),
    "atan2": (lambda x, y, row: cw.atan2(x, y), lambda x, y, row: x.atan2(y), 3, False),
    "x % row": (lambda x, y, row: x % row, lambda x, y, row: x % row, 2, False),
    "x * row": (lambda x, y, row: x * row, lambda x, y, row: x * row, 2, True),
    "row sums": (lambda x, y, row: cw.sum(x, 1), lambda x, y, row: x.sum(1), 1, True),
    "column sums": (lambda x, y, row: cw.sum(x, 0), lambda x, y, row: x.sum(0), 1, True),
    "row var": (lambda x, y, row: cw.var(x, 1), lambda x, y, row: x.var(1, correction=0), 1, True),
    "column var": (lambda x, y, row: cw.var(x, 0), lambda x, y, row: x.var(0, correction=0), 1, True),
    "row argmax": (lambda x, y, row: cw.argmax(x, 1), lambda x, y, row: x.argmax(1), 1, True),
    "row cumsum": (lambda x, y, row: x.cumsum(1), lambda x, y, row: x.cumsum(1), 2, True),
    "layer_norm": (
        lambda x, y, row: cw.nn.layer_norm(x, row, row),
        lambda x, y, row: F.layer_norm(x, row.shape, row, row),
        2,
        True,
    ),
    "softmax": (lambda x, y, row: cw.nn.softmax(x), lambda x, y, row: x.softmax(1), 2, True),
}


def race(
    ours: Callable[[], Any], theirs: Callable[[], Any], repeats: int, warm_up: float = 0
) -> tuple[float, float]:
    """The median seconds of a call on each side. They take turns, so that both meet the same clocks."""
    once = cw.compile(ours)  # within the outer function, this keeps unused results from being dropped

    @cw.compile
    def replay() -> None:
        for _ in range(repeats):
            once()

    def sample_ours() -> float:
        start = time.perf_counter()
        replay()
        cw.default_device().synchronize()
        return (time.perf_counter() - start) / repeats

    def sample_theirs() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            theirs()
        if PEER == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    sample_ours(), sample_theirs()
    steady = time.perf_counter() + warm_up
    while time.perf_counter() < steady:  # an idle GPU runs at a fraction of its clock
        sample_ours()
    first, second = zip(*[(sample_ours(), sample_theirs()) for _ in range(7)])
    return median(first), median(second)


def error_of(ours: cw.Tensor, theirs: torch.Tensor) -> float:
    """On about a million elements, from rows throughout."""
    step = max(ours.size >> 20, 1)
    expected = theirs[::step].double().cpu()
    return float((torch.from_dlpack(ours[::step]) - expected).norm() / expected.norm())


def bandwidth_rows(megabytes: float) -> Iterator[Row]:
    count, rng = int(megabytes * 1e6) // 4096 * 1024, np.random.default_rng(0)
    host = rng.standard_normal(count, np.float32)
    ours_flat, theirs_flat = [cw.array(host)], [torch.from_numpy(host).to(PEER)]
    for flat in ours_flat, theirs_flat:
        flat.append(flat[0] * 0.5)

    source = (Path(__file__).parent / "templates/copy.wgsl").read_text("utf-8")
    kernel = cw.Kernel(source, constants={"threads": 256}, checked=False)
    copy = partial(kernel, ours_flat[0], shape=count, grid=count // 1024)
    seconds = race(copy, theirs_flat[0].clone, REPEATS, warm_up=2 * (PEER == "cuda"))
    ceiling = 8 * count / min(seconds)  # the faster of the two copies

    def row(case: str, shape: tuple[int, ...], size: int, seconds: tuple[float, float], error: float) -> Row:
        shares = {"of_copy": size / seconds[0] / ceiling, "torch_of_copy": size / seconds[1] / ceiling}
        return timed_row(case, shape, seconds, error) | {"gb_per_s": size / seconds[0] / 1e9} | shares

    yield row("copy", (count,), 8 * count, seconds, error_of(copy(), theirs_flat[0]))
    for length in LENGTHS:
        shape = (count // length, length)
        size, vector = shape[0] * length, rng.standard_normal(length, np.float32)
        ours = *(flat[:size].reshape(shape) for flat in ours_flat), cw.array(vector)
        theirs = *(flat[:size].reshape(shape) for flat in theirs_flat), torch.from_numpy(vector).to(PEER)
        for name, (our_op, their_op, passes, every_length) in OPERATIONS.items():
            if size and (every_length or length == LENGTHS[0]):
                seconds = race(partial(our_op, *ours), partial(their_op, *theirs), REPEATS)
                yield row(name, shape, 4 * size * passes, seconds, error_of(our_op(*ours), their_op(*theirs)))


def timed_row(case: str, shape: tuple[int, ...], seconds: tuple[float, float], error: float) -> Row:
    times = {"us": seconds[0] * 1e6, "torch_us": seconds[1] * 1e6, "ratio": seconds[1] / seconds[0]}
    return {"case": case, "shape": shape, **times, "error": error, "correct": error <= BOUND}


def resnet18(ops: SimpleNamespace) -> Callable[[Any], Any]:
    """With random weights, and batch norms folded into the convolutions on both sides."""
    rng = np.random.default_rng(0)

    def weights(*shape: int) -> tuple[Any, Any]:
        weight = rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
        return ops.array(weight), ops.array(rng.standard_normal(shape[0], np.float32))

    stem, head, widths = weights(64, 3, 7, 7), weights(1000, 512), [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = [
        (weights(new, old, 3, 3), weights(new, new, 3, 3), weights(new, old, 1, 1) if new != old else None)
        for old, new in pairwise(widths)
    ]

    def forward(x: Any) -> Any:
        x = ops.max_pool2d(ops.conv2d(x, *stem, stride=2, padding=3, activation="relu"), 3, 2, 1)
        for first, second, shortcut in blocks:
            y = ops.conv2d(x, *first, stride=2 if shortcut else 1, padding=1, activation="relu")
            x = ops.conv2d(x, *shortcut, stride=2) if shortcut else x
            x = ops.relu(ops.conv2d(y, *second, padding=1, residual=x))
        return ops.linear(ops.mean(x, (2, 3)), *head)

    return forward


def torch_conv2d(*operands: Any, activation: str | None = None, residual: Any = None, **options: Any) -> Any:
    y = F.conv2d(*operands, **options)
    y = y.relu_() if activation else y
    return y if residual is None else y.add_(residual)


def resnet_row(batch: int, image: int) -> Row:
    here = SimpleNamespace(**vars(cw) | vars(cw.nn))
    there = SimpleNamespace(
        **vars(F) | {"array": lambda a: torch.from_numpy(a).to(PEER), "conv2d": torch_conv2d},
        mean=torch.mean,
    )
    images = np.random.default_rng(1).standard_normal((batch, 3, image, image), np.float32)
    ours, theirs = (partial(resnet18(ops), ops.array(images)) for ops in (here, there))
    seconds = race(ours, theirs, -(-REPEATS // 8))
    return timed_row("ResNet-18", images.shape, seconds, error_of(cw.compile(ours)(), theirs()))


def rows(megabytes: float = 256, batch: int = 32, image: int = 224) -> Iterator[Row]:
    """One dict a case. `ratio` is our speed over PyTorch's, and `of_copy` our share of a copy's bandwidth."""
    yield from bandwidth_rows(megabytes)
    yield resnet_row(batch, image)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--megabytes", type=float, default=256, help="of a matrix, which must fit one binding"
    )
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--image", type=int, default=224, help="the height and width of ResNet's images")
    parser.add_argument("--json", action="store_true", help="print each row as a line of JSON")
    arguments, wrong = parser.parse_args(), []
    if not arguments.json:
        print(f"{cw.default_device()}, beside PyTorch {torch.__version__} on {PEER}")
    for row in rows(arguments.megabytes, arguments.batch, arguments.image):
        line = "{case:12} {shape!s:18} {us:9.1f} µs, PyTorch {torch_us:9.1f} µs, {ratio:5.2f}x"
        line += ", error {error:.0e}"
        if "of_copy" in row:
            line += ", {gb_per_s:.0f} GB/s, {of_copy:.0%} of a copy (PyTorch {torch_of_copy:.0%})"
        print(json.dumps(row) if arguments.json else line.format(**row), flush=True)
        wrong += [] if row["correct"] else [f"{row['case']} {row['shape']}"]
    if wrong:
        raise SystemExit(f"wrong results: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
