"""Runs groups of benchmarks beside their peers, and updates those groups in the results file."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any

import cliffs
import generation
import lora
import model_files
import offload
import real_weights
import serving
from dense import Convolution, Matmul
from workers import Entry, Worker, race

from cera_wgpu.formats.table import FORMATS
from cera_wgpu.tuning.chain import Chain

Rows = Iterator[dict[str, Any]]
RESULTS = Path(__file__).with_name("results.json")
UNITS_OFF = {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}
SWEEP = (1, 2, 3, 4, 6, 8, 12, 16, 17, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048)
LAYERS = {
    "135M": (576, 1536),
    "0.5B": (896, 4864),
    "1B": (2048, 8192),
    "8B attention": (4096, 4096),
    "70B": (8192, 28672),
}
_started: dict[str, Worker] = {}


def worker(name: str) -> Worker:
    if name not in _started:
        if name.startswith("ggml"):
            _started[name] = Worker("ggml_peer", UNITS_OFF if name == "ggml off" else {})
        elif name == "torch":
            _started[name] = Worker("torch_peer")
        else:  # an empty cache folder keeps tuning results out
            route = "unchecked" if name == "ours" else name
            settings = {"CERA_WGPU_CACHE": _scratch().name, "CERA_WGPU_ROUTE": route}
            python = [os.environ["SPIRV_PYTHON"]] if name == "spirv" else []
            _started[name] = Worker("ours", settings, *python)
    return _started[name]


@cache
def _scratch() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory()


def _files(names: Iterable[str]) -> dict[str, Path]:
    worker("dawn")  # for its version
    return model_files.written(names, Path(os.environ.get("BENCHMARK_MODELS") or _scratch().name))


def _entry(name: str, chain: Chain) -> Entry:
    if name.startswith("ggml"):
        return Entry(worker(name), "products", (chain,))
    route, precision = ("ours", "exact") if name == "exact" else (name, "fast")
    return Entry(worker(route), "products", (chain, precision))


def _row(chain: Chain, entries: dict[str, Entry]) -> dict[str, Any]:
    return {"dtype": chain.dtype, "m": chain.m, "bytes": chain.bytes, "flops": chain.flops} | race(entries)


def _beside_ggml(chain: Chain, *more: str) -> dict[str, Any]:
    """Both ggml and we use matrix units from 9 rows on."""
    names = ["ours", "ggml", *more, *["ggml off"] * (chain.m > 8), *["dawn"] * (chain.m > 8)]
    return _row(chain, {name: _entry(name, chain) for name in names})


def ceilings() -> Rows:
    size = min(256 << 20, worker("ours").ask("call", "binding_bytes", ()))
    yield {"bytes": 2 * size} | race({"copy": Entry(worker("ours"), "copy", (size,))})
    yield worker("ours").ask("call", "host_costs", ())


def rows() -> Rows:
    for dtype in "q4_0", "q8_0", "q4_k", "q6_k":
        for m in SWEEP if dtype == "q4_0" else (1, 2, 4, 8, 16, 64, 512):
            yield _beside_ggml(Chain(dtype, m), *["exact"] * (m in (1, 512)))


def formats() -> Rows:
    for format in FORMATS.values():
        if format.quantized or format.name in ("f16", "bf16"):
            yield _beside_ggml(Chain(format.name, 1))


def shapes() -> Rows:
    for name, shape in LAYERS.items():
        for m in 1, 8, 64, 512:
            yield {"layer": name, "shape": shape} | _beside_ggml(Chain("q4_0", m, *shape))


def kernels() -> Rows:
    cases = {
        "matmul 4096³": Matmul(1, 4096, 4096, 4096),
        "matmul 32×(512×64×512)": Matmul(32, 512, 64, 512),
        "conv 3×3, 8×64×56×56": Convolution(8, 64, 56),
        "conv 3×3, 8×256×14×14": Convolution(8, 256, 14),
        "depthwise 3×3, 8×256×56×56": Convolution(8, 256, 56, 256),
    }
    names = ["ours", *["torch"] * bool(importlib.util.find_spec("torch"))]
    for label, case in cases.items():
        entries = {name: Entry(worker(name), "dense", (case,)) for name in names}
        yield {"case": label, "flops": case.flops} | race(entries)


def fusion() -> Rows:
    for route, m in ("ours", 1), ("ours", 8), ("ours", 512), ("dawn", 512):
        entries = {
            name: Entry(worker(route), "gated", (Chain("q4_0", m), name == "fused"))
            for name in ("fused", "apart")
        }
        yield {"route": route, "m": m} | race(entries)


def routes() -> Rows:
    names = ["naga", "unchecked", *["spirv"] * ("SPIRV_PYTHON" in os.environ), "dawn"]
    for dtype in "q4_0", "q8_0", "q6_k":
        for m, precision, kernel in (
            (512, "exact", "classic"),
            (512, "exact", None),
            (512, "fast", None),
            (1, "fast", None),
        ):
            chain = Chain(dtype, m)
            entries = {name: Entry(worker(name), "products", (chain, precision, kernel)) for name in names}
            yield {"precision": precision, "kernel": kernel or "default"} | _row(chain, entries)


def attention() -> Rows:
    for tokens, depth in (512, 0), (512, 16384), (1, 16384):
        entries = {name: Entry(worker(name), "attention", (tokens, depth)) for name in ("ours", "dawn")}
        yield {"tokens": tokens, "depth": depth} | race(entries)


def whole_models() -> Rows:
    return generation.rows(_files([*generation.MAIN, "1B"]), generation.MAIN)


def sweeps() -> Rows:
    worker("dawn")  # for its version
    os.environ["CERA_WGPU_CACHE"] = _scratch().name  # which keeps tuning results out
    return cliffs.rows(Path(_scratch().name))


def adapters() -> Rows:
    os.environ["CERA_WGPU_CACHE"] = _scratch().name
    return lora.rows(_files(["8B"])["8B"])


def memory() -> Rows:
    return offload.rows(_files([offload.DENSE, offload.EXPERTS]))


def architectures() -> Rows:
    return generation.rows(_files(generation.OTHERS), generation.OTHERS)


def latent_and_mamba() -> Rows:
    return generation.rows(_files(generation.LATENT_AND_MAMBA), generation.LATENT_AND_MAMBA)


def server() -> Rows:
    return serving.rows(_files(["8B"])["8B"], environment={"CERA_WGPU_CACHE": _scratch().name})


def real() -> Rows:
    return real_weights.rows()


def tensors() -> Rows:
    if importlib.util.find_spec("torch"):
        worker("dawn"), worker("torch")  # for their versions
        for script, *arguments in ("tensor_ops.py", "--json"), ("embeddings.py",), ("vision.py",):
            command = [sys.executable, Path(__file__).with_name(script), *arguments]
            yield from map(json.loads, subprocess.check_output(command).splitlines())


GROUPS = {
    f.__name__: f
    for f in (
        rows,
        formats,
        shapes,
        ceilings,
        kernels,
        fusion,
        routes,
        attention,
        whole_models,
        sweeps,
        architectures,
        latent_and_mamba,
        adapters,
        memory,
        server,
        real,
        tensors,
    )
}


def _brief(row: dict[str, Any]) -> str:
    shown = {key: value for key, value in row.items() if key not in ("bytes", "flops", "shape")}
    return "  ".join(
        f"{key} {value['us'] if isinstance(value, dict) else value}" for key, value in shown.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)} (default: all)")
    parser.add_argument("--results", type=Path, default=RESULTS, metavar="FILE")
    args = parser.parse_args()
    if unknown := set(args.groups) - GROUPS.keys():
        parser.error(f"no group is called {', '.join(unknown)}")
    results = json.loads(args.results.read_bytes()) if args.results.exists() else {}
    try:
        for group in args.groups or GROUPS:
            measured = []
            for row in GROUPS[group]():
                measured.append(row)
                print(f"{group}: {_brief(row)}", flush=True)
            results[group] = {
                "date": str(date.today()),
                "adapter": worker("ours").ask("call", "adapter", ()),
                "software": sorted({w.ask("call", "version", ()) for w in _started.values()}),
                "rows": measured,
            }
            args.results.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8")
    finally:
        for started in _started.values():
            started.close()


if __name__ == "__main__":
    main()
