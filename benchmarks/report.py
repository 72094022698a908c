"""Prints the results as tables, and writes them and the plots into README.md and docs/performance.md.

A table replaces what stands between `<!-- table: NAME -->` and `<!-- end -->`.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import plots

Row = dict[str, Any]
Lines = Iterator[Sequence[object]]  # the heading first
ROOT = Path(__file__).parents[1]
SLOT = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.S)
RESULTS = json.loads((ROOT / "benchmarks/results.json").read_bytes())
HEADLINES = (
    ("8B", "tg128", "greedy decoding"),
    ("8B", "top_p=0.9", "sampled decoding"),
    ("8B", "16 sequences", "16 sequences"),
    ("8B", "pp512", "512-token prompt"),
    ("8B", "pp4096", "4096-token prompt"),
    ("0.6B", "pp512", "512-token prompt"),
)
TABLES: dict[str, Callable[[], Lines]] = {}


def table(lines: Callable[[], Lines]) -> Callable[[], Lines]:
    TABLES[lines.__name__] = lines
    return lines


def rows(group: str, **wanted: object) -> list[Row]:
    return [row for row in RESULTS.get(group, {"rows": []})["rows"] if wanted.items() <= row.items()]


def ceiling() -> float:
    """GB/s of a copy."""
    copy = rows("ceilings")[0]
    return float(copy["bytes"] / copy["copy"]["us"] / 1e3)


def time(row: Row, name: str) -> str:
    return f"{row[name]['us']:.{int(row[name]['us'] < 100)}f}" if name in row else ""


def ratio(row: Row, peer: str, name: str = "ours") -> str:
    return f"{row[peer]['us'] / row[name]['us']:.2f}" if peer in row and name in row else ""


def bandwidth(row: Row, name: str = "ours") -> tuple[str, str]:
    rate = row["bytes"] / row[name]["us"] / 1e3
    return f"{rate:.0f}", f"{rate / ceiling():.1%}"


def teraflops(row: Row, name: str = "ours") -> str:
    return f"{row['flops'] / row[name]['us'] / 1e6:.1f}"


@table
def headline() -> Lines:
    yield "Case", "Default route", "`dawn` route"
    for m in 1, 8, 64, 512:
        (row,) = rows("rows", dtype="q4_0", m=m)
        ours, dawn = ratio(row, "ggml"), ratio(row, "ggml", "dawn")
        yield f"Q4_0 matmul, {m} row{'s' * (m > 1)}", f"{ours}×", dawn and f"{dawn}×"
    for model, test, label in HEADLINES:
        (row,) = rows("whole_models", model=model, test=test)
        peer = rows("whole_models", model=model, test=test if "llama" in row else "tg128")[0]["llama"]
        yield f"{model} model, {label}", *(f"{row[name] / peer:.2f}×" for name in ("ours", "dawn"))


@table
def machine() -> Lines:
    yield "Group", "Date", "Adapter", "Driver", "Software"
    for group, result in RESULTS.items():
        adapter = result["adapter"]
        where = f"{adapter['name']}, {adapter['backend']}"
        yield f"`{group}`", result["date"], where, adapter["driver"], "; ".join(result["software"])


@table
def ceilings() -> Lines:
    host = rows("ceilings")[1]
    yield "Measure", "Value"
    yield "Copy bandwidth, read and written", f"{ceiling():.0f} GB/s"
    yield "Host time a dispatch, eager `linear`", f"{host['eager']:.1f} µs"
    yield "Host time a dispatch, replayed by `compile`", f"{host['replay']:.1f} µs"


@table
def one_row() -> Lines:
    yield "Format", "Precision", "Ours", "GB/s", "Of a copy", "ggml", "Ratio"
    for row in rows("rows", m=1):
        for precision, name in ("fast", "ours"), ("exact", "exact"):
            ours = time(row, name), *bandwidth(row, name)
            yield row["dtype"].upper(), precision, *ours, time(row, "ggml"), ratio(row, "ggml", name)


@table
def several_rows() -> Lines:
    counts = 2, 4, 8, 16
    yield "Format", *(f"M={m}: ours / ggml" for m in counts), "Geometric mean of ratios"
    for dtype in dict.fromkeys(row["dtype"] for row in rows("rows")):
        found = [rows("rows", dtype=dtype, m=m)[0] for m in counts]
        mean = geometric_mean(row["ggml"]["us"] / row["ours"]["us"] for row in found)
        yield dtype.upper(), *(f"{time(row, 'ours')} / {time(row, 'ggml')}" for row in found), f"{mean:.2f}"


@table
def many_rows() -> Lines:
    yield "Format", "M", "Ours", "TFLOP/s", "ggml, units off", "Ratio", "ggml", "Ratio", "`dawn`", "Ratio"
    for row in rows("rows", m=64) + rows("rows", m=512):
        peers = [cell(row, peer) for peer in ("ggml off", "ggml") for cell in (time, ratio)]
        dawn = time(row, "dawn"), ratio(row, "ggml", "dawn")
        yield row["dtype"].upper(), row["m"], time(row, "ours"), teraflops(row), *peers, *dawn


@table
def many_exact() -> Lines:
    yield "Format", "Ours", "TFLOP/s"
    for row in rows("rows", m=512):
        yield row["dtype"].upper(), time(row, "exact"), teraflops(row, "exact")


@table
def formats() -> Lines:
    yield "Format", "Ours", "GB/s", "Of a copy", "ggml", "Ratio"
    for row in rows("formats"):
        yield row["dtype"].upper(), time(row, "ours"), *bandwidth(row), time(row, "ggml"), ratio(row, "ggml")
    both = [row for row in rows("formats") if "ggml" in row and row["dtype"] not in ("f16", "bf16")]
    mean = geometric_mean(row["ggml"]["us"] / row["ours"]["us"] for row in both)
    yield "Quantized, geometric mean", "", "", "", "", f"{mean:.2f}"


@table
def shapes() -> Lines:
    yield "Layer", "Shape", "M", "Ours", "ggml", "Ratio", "`dawn`", "Ratio"
    for row in rows("shapes"):
        case = row["layer"], "↔".join(map(str, row["shape"])), row["m"]
        dawn = time(row, "dawn"), ratio(row, "ggml", "dawn")
        yield *case, time(row, "ours"), time(row, "ggml"), ratio(row, "ggml"), *dawn


@table
def kernels() -> Lines:
    yield "Case", "Ours", "TFLOP/s", "cuBLAS or cuDNN", "Ratio"
    for row in rows("kernels"):
        yield row["case"], time(row, "ours"), teraflops(row), time(row, "torch"), ratio(row, "torch")


@table
def fusion() -> Lines:
    yield "Route", "M", "`swiglu`", "Two `linear`s and `*`", "Ratio"
    for row in rows("fusion"):
        route = "default" if row["route"] == "ours" else f"`{row['route']}`"
        yield route, row["m"], time(row, "fused"), time(row, "apart"), ratio(row, "apart", "fused")


@table
def routes() -> Lines:
    names = "naga", "unchecked", "spirv", "dawn"
    yield "Format", "M", "Precision", "Kernel", *(f"`{name}`" for name in names)
    for row in rows("routes"):
        yield row["dtype"].upper(), row["m"], row["precision"], row["kernel"], *(time(row, n) for n in names)


@table
def few_rows() -> Lines:
    yield "M", "`few_row`", "`matrix`"
    for row in rows("few_rows"):
        yield row["m"], time(row, "few_row"), time(row, "matrix")


def _beside_llama(*tests: str) -> Lines:
    yield "Model", "Test", "llama.cpp", "Ours", "Ratio", "`dawn`", "Ratio"
    for row in rows("whole_models"):
        if row["test"] in tests:
            ours = [
                cell
                for who in ("ours", "dawn")
                for cell in (f"{row[who]:.0f}", f"{row[who] / row['llama']:.2f}")
            ]
            yield row["model"], row["test"], f"{row['llama']:.0f}", *ours


@table
def decoding() -> Lines:
    return _beside_llama("tg128", "tg128 at 16384", "4 sequences", "16 sequences", "64 sequences")


@table
def prompts() -> Lines:
    return _beside_llama("pp32", "pp128", "pp512", "pp4096", "pp512 at 16384")


def _by_model(tests: Sequence[str], cell: Callable[[Row], str]) -> Lines:
    models = [row["model"] for row in rows("whole_models", test=tests[0])]
    yield "", *models
    for test in tests:
        yield test, *("".join(map(cell, rows("whole_models", model=model, test=test))) for model in models)


@table
def sampling() -> Lines:
    def share(row: Row) -> str:
        return f"{row['dawn'] / rows('whole_models', model=row['model'], test='tg128')[0]['dawn']:.0%}"

    tests = "top_p=0.9", "top_k=40, a penalty", "a JSON schema", "a wrong draft", "steps with 4 guesses"
    return _by_model(tests, share)


@table
def start() -> Lines:
    def figures(row: Row) -> str:
        return " / ".join(
            f"{row[who]:.{int(row[who] < 50)}f}" for who in ("ours", "dawn", "llama") if who in row
        )

    return _by_model(("start, s", "worst stall, s", "memory while loading, MiB"), figures)


@table
def real() -> Lines:
    yield "Case", "Tokens", "Value"
    yield from ((row["case"], row["tokens"], row["value"]) for row in rows("real"))


@table
def attention() -> Lines:
    yield "Queries", "Keys before them", "Ours", "`dawn`"
    for row in rows("attention"):
        yield row["tokens"], row["depth"], time(row, "ours"), time(row, "dawn")


def markdown(name: str) -> str:
    heading, *body = TABLES[name]()
    if not body:
        return "The results file has no rows for this table.\n"
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in (heading, ["---"] * len(heading), *body))


def main() -> None:
    for name in TABLES:
        print(f"{name}\n{markdown(name)}")
    for page in ROOT / "README.md", ROOT / "docs/performance.md":
        text = SLOT.sub(lambda slot: slot[1] + markdown(slot[2]) + slot[3], page.read_text("utf-8"))
        page.write_text(text, "utf-8")
    plots.time_against_rows(rows("rows", dtype="q4_0"), RESULTS["rows"]["adapter"], ROOT / "docs/rows.png")
    depths = [row for row in rows("whole_models", model="8B") if row["test"].startswith("pp512")]
    plots.prompt_against_depth(depths, RESULTS["whole_models"]["adapter"], ROOT / "docs/depth.png")
    plots.bandwidth(rows("formats"), ceiling(), RESULTS["formats"]["adapter"], ROOT / "docs/formats.png")


if __name__ == "__main__":
    main()
