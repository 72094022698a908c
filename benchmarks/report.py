"""Prints the results as tables, and writes them and the plots into README.md and docs/performance.md.

A table replaces what stands between `<!-- table: NAME -->` and `<!-- end -->`.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import product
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
    ("8B", "tg128", "8B model, greedy decoding"),
    ("8B", "top_p=0.9", "8B model, sampled decoding"),
    ("8B", "16 sequences", "8B model, 16 sequences"),
    ("8B", "pp4096", "8B model, a prompt of 4096 tokens"),
    ("8B", "pp512 at 16384", "8B model, 512 tokens after 16384"),
    ("Qwen3-30B-A3B", "16 sequences", "Experts (half of Qwen3-30B-A3B), 16 sequences"),
)
MODEL_GROUPS = ("whole_models", "architectures")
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


def card(group: str) -> str:
    return str(RESULTS[group]["adapter"]["name"].removeprefix("NVIDIA ").split()[0])


def rate(row: Row, name: str) -> str:
    return f"{row[name]:.0f}" if name in row else ""


def lead(row: Row, name: str) -> str:
    return f"{row[name] / row['llama']:.2f}" if name in row else ""


@table
def headline() -> Lines:
    yield "Case", "Route", "Ours", "llama.cpp", "Our speed", "Card"
    for m in 1, 8, 512:
        (row,) = rows("rows", dtype="q4_0", m=m)
        times = (f"{time(row, name)} µs" for name in ("ours", "ggml"))
        yield (
            f"Q4_0 matmul, {m} row{'s' * (m > 1)}",
            "default",
            *times,
            f"{ratio(row, 'ggml')}×",
            card("rows"),
        )
    for (model, test, label), group in product(HEADLINES, MODEL_GROUPS):
        for row in rows(group, model=model, test=test):
            if test.startswith("top_p"):  # llama-bench does not sample
                row = rows(group, model=model, test="tg128")[0] | row
            rates = (f"{rate(row, name)} tokens/s" for name in ("dawn", "llama"))
            yield label, "`dawn`", *rates, f"{lead(row, 'dawn')}×", card(group)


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


def _beside_llama(found: list[Row]) -> Lines:
    routes = {"dawn": "`dawn`"} | ({"ours": "Default route"} if any("ours" in row for row in found) else {})
    yield "Model", "Test", "llama.cpp", *(cell for label in routes.values() for cell in (label, "Ratio"))
    for row in found:
        yield (
            row["model"],
            row["test"],
            rate(row, "llama"),
            *(f(row, who) for who in routes for f in (rate, lead)),
        )


@table
def decoding() -> Lines:
    return _beside_llama([row for row in rows("whole_models") if re.match(r"tg|\d+ sequences", row["test"])])


@table
def prompts() -> Lines:
    return _beside_llama([row for row in rows("whole_models") if row["test"].startswith("pp")])


@table
def architectures() -> Lines:
    return _beside_llama(rows("architectures"))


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
        ours, peer = (
            f"{row[who]:.{2 * (row[who] < 50)}f}" if who in row else "" for who in ("dawn", "llama")
        )
        return f"{ours} (llama.cpp {peer})" if peer else ours

    return _by_model(("start, s", "worst stall, s", "memory while loading, MiB"), figures)


@table
def server() -> Lines:
    measures = [
        "tokens/s",
        *(f"{wait}, {at}" for wait in ("first token", "between tokens") for at in ("median", "p99")),
    ]
    yield "", *measures
    for row in rows("server"):
        yield f"`{row['contender']}`", *(f"{row[name]:.1f}" if name in row else "" for name in measures)


@table
def bandwidths() -> Lines:
    found = [row for row in rows("tensors") if "of_copy" in row and len(row["shape"]) == 2]
    lengths = sorted({row["shape"][1] for row in found})
    yield "Row length", *lengths
    for case in dict.fromkeys(row["case"] for row in found):
        cells = {row["shape"][1]: row for row in found if row["case"] == case}
        shares = {
            length: f"{row['of_copy']:.0%} ({row['torch_of_copy']:.0%})" for length, row in cells.items()
        }
        yield case, *(shares.get(length, "") for length in lengths)


@table
def networks() -> Lines:
    yield "Case", "Input", "Ours", "PyTorch", "Ratio"
    for row in rows("tensors"):
        if "of_copy" not in row:
            shape = "×".join(map(str, row["shape"]))
            yield row["case"], shape, rate(row, "us"), rate(row, "torch_us"), f"{row['ratio']:.2f}"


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
    if not body:  # as `tensors` is without PyTorch
        return "This has not been measured.\n"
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
