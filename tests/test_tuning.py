"""The tuner. Candidates really run, but their times are made up, so that the outcome is certain."""

import json
import random
import subprocess
import sys
from dataclasses import replace

import pytest
from absent import H100
from support import assert_product, normal, weights

import cera_wgpu as cw
from cera_wgpu.cli import main
from cera_wgpu.formats.table import lookup
from cera_wgpu.kernels.few_row import FewRow
from cera_wgpu.kernels.operands import Form, Operand
from cera_wgpu.ops.expert_linear import expert_linear
from cera_wgpu.planning import defaults, stored
from cera_wgpu.planning.matmul_space import MatmulSpace
from cera_wgpu.planning.problem import Problem
from cera_wgpu.tuning import timing
from cera_wgpu.tuning.reference import random_blocks
from cera_wgpu.tuning.search import spaces_of
from cera_wgpu.tuning.workload import MatmulWorkload

X = normal(2, 256)
QUIET = {"seconds": 600, "progress": False}


@pytest.fixture
def fresh(tmp_path, monkeypatch, device):
    """A Device with an empty cache folder."""
    monkeypatch.setenv("CERA_WGPU_CACHE", str(tmp_path))
    monkeypatch.setattr("cera_wgpu.tuning.workload.MOST_COPIES", 2)
    monkeypatch.setattr(timing, "STEADY", 0)
    return cw.Device(route=device.route)


def is_rival(choice):
    return getattr(choice.kernel, "lanes", None) == 2


@pytest.fixture
def rival(monkeypatch):
    """Offers one candidate beside the default, whose times are `rival.times` in turn, against 1."""

    def seeds(space):
        yield (default := defaults.choose(space.problem, space.device))
        yield replace(default, kernel=replace(default.kernel, lanes=2))

    def sample(contender):
        if not is_rival(contender.choice):
            return 1.0
        seeds.times.append(seeds.times.pop(0))
        return seeds.times[-1]

    seeds.times = [0.5]
    monkeypatch.setattr(MatmulSpace, "seeds", seeds)
    monkeypatch.setattr(MatmulSpace, "neighbours", lambda *args: [])
    monkeypatch.setattr(timing.Contender, "sample", sample)
    return seeds


def tuned(device):
    (result,) = cw.tune(cw.linear, X, weights("q4_0", 96, 256, device=device)[0], **QUIET)
    return result


def plan(device):
    return str(cw.explain(cw.linear, X, weights("q4_0", 96, 256, device=device)[0]))


def test_a_winner_is_used_at_once_and_by_later_processes(fresh, rival):
    w, values = weights("q4_0", 96, 256, device=fresh)
    before = plan(fresh)
    cw.linear(X, w)
    result = tuned(fresh)
    assert (result.default_seconds, result.seconds) == (1.0, 0.5) and "lanes=2" in result.winner
    assert "2.00 times as fast" in str(result) and plan(fresh) != before
    assert_product(cw.linear(X, w), X, values)
    script = (
        f"import numpy as np, cera_wgpu as cw; d = cw.Device(route={fresh.route!r});"
        "w = cw.quantize(np.ones((96, 256)), 'q4_0', device=d);"
        "print(cw.explain(cw.linear, np.ones((2, 256)), w))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == plan(fresh).strip()


@pytest.mark.parametrize("times", [[0.99], [1.2], [0.5, 0.5, 0.5, 1.1]], ids=str)
def test_a_gain_within_the_noise_does_not_win(fresh, rival, times):
    before, rival.times = plan(fresh), times.copy()
    assert "the default stays" in str(tuned(fresh)) and plan(fresh) == before


def test_a_winner_that_has_become_slow_is_dropped(fresh, rival):
    before = plan(fresh)
    assert tuned(fresh).winner
    rival.times = [2.0]
    assert not tuned(fresh).winner and plan(fresh) == plan(cw.Device(route=fresh.route)) == before


STORE = "out[starts.x + m * p.out_m_stride + n * p.out_n_stride] = value;"
FAULTS = {
    "half the value": (STORE.replace("value", "value / 2.0"), "wrong"),
    "one column is left out": (f"if n != 95u {{ {STORE} }}", "wrong"),
    "a syntax error": (STORE.rstrip(";"), "cannot compile"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_candidate_is_excluded_however_fast(fresh, rival, monkeypatch, caplog, fault):
    (store, reason), source, before = FAULTS[fault], FewRow.source, plan(fresh)

    def faulty(kernel):
        right = source(kernel)
        assert STORE in right.code
        return replace(right, code=right.code.replace(STORE, store)) if kernel.lanes == 2 else right

    monkeypatch.setattr(FewRow, "source", faulty)
    result = tuned(fresh)
    assert not result.winner and plan(fresh) == before
    ((candidate, why),) = result.excluded.items()
    assert "lanes=2" in candidate and reason in why and f"excluded: {candidate}" in str(result)
    caplog.clear()


def with_choice(**changes):
    return lambda file: file | {"choices": {name: c | changes for name, c in file["choices"].items()}}


DAMAGE = {
    "not an object": lambda file: [1],
    "another version": lambda file: file | {"version": stored.VERSION + 1},
    "another driver": lambda file: file | {"driver": "older"},
    "no choices": lambda file: file | {"choices": None},
    "an unknown kernel": with_choice(kernel="Sparse"),
    "no settings": with_choice(settings={}),
    "no splits": with_choice(splits=0),
    "an unknown route": with_choice(route="glsl"),
    "cut short": None,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_reported_and_then_replaced(fresh, rival, caplog, damage):
    before, path = plan(fresh), stored.table(fresh).path
    tuned(fresh)
    text = path.read_text()
    path.write_text(json.dumps(DAMAGE[damage](json.loads(text))) if DAMAGE[damage] else text[:99])
    later = cw.Device(route=fresh.route)
    assert plan(later) == before and f"ignoring the tuning results in {path}" in caplog.text
    tuned(later)
    assert path.read_text() == text
    caplog.clear()


def test_a_winner_serves_this_process_when_it_cannot_be_stored(fresh, rival, caplog, tmp_path):
    before = plan(fresh)
    (tmp_path / "tuned").touch()
    assert tuned(fresh).winner and plan(fresh) != before and "cannot store" in caplog.text
    caplog.clear()


def test_two_devices_keep_each_others_results(fresh, rival):
    other = cw.Device(route=fresh.route)
    plan(other)
    tuned(fresh)
    cw.tune(cw.linear, X, weights("q8_0", 96, 256, device=other)[0], **QUIET)
    assert len(json.loads(stored.table(fresh).path.read_text())["choices"]) == 2


def test_nothing_is_tuned_unasked(fresh, tmp_path):
    w, values = weights("q4_0", 96, 256, device=fresh)
    assert_product(cw.linear(X, w), X, values)
    assert not (tmp_path / "tuned").exists()


def test_every_product_of_a_compiled_function_is_found_once(fresh, rival):
    up, down = (weights("q4_0", *shape, device=fresh)[0] for shape in [(96, 256), (256, 96)])
    twice = cw.compile(lambda x: cw.linear(cw.linear(cw.linear(cw.linear(x, up), down), up), down))
    report = cw.tune(twice, cw.array(X, device=fresh), **QUIET)
    assert [result.product.split("M<=")[1] for result in report] == ["2 N=96 K=256", "2 N=256 K=96"]


@pytest.mark.parametrize("m", [48, 80, 160])
def test_a_default_whose_tile_suits_one_size_leads_only_to_choices_that_can_be_stored(m):
    w = Operand("blocks", lookup("q4_0"))
    space = MatmulSpace(Problem(Form(Operand("aligned", lookup("f32")), (w,)), m, 14336, 4096, 1, True), H100)
    default, *others = space.seeds()
    near = list(space.neighbours(default, ["dawn"]))
    assert default.kernel.tile_m == m and near
    assert all(space.lists(choice.kernel) for choice in others + near)


def test_a_call_without_products(fresh):
    assert "nothing to tune" in str(cw.tune(lambda x: x + x, cw.array(X, device=fresh), **QUIET))


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf"), "5", None])
def test_bad_budgets(seconds):
    with pytest.raises(cw.FormatError, match="seconds must be"):
        cw.tune(cw.linear, X, X, seconds=seconds)


CALLS = {
    "few rows": lambda w: (cw.linear, normal(3, 512), w("q4_k", 70, 512)),
    "many rows": lambda w: (cw.linear, normal(70, 288), w("q8_0", 100, 288)),
    "gated": lambda w: (cw.swiglu, normal(20, 256), w("q6_k", 70, 256), w("q4_0", 70, 256)),
    "experts": lambda w: (expert_linear, normal(9, 256), w("q4_0", 4, 70, 256), [[0, 3]] * 9),
    "batched": lambda w: (cw.matmul, w("f32", 3, 37, 50), w("f16", 3, 50, 66)),
    "convolution": lambda w: (cw.conv2d, w("f32", 2, 5, 12, 11), w("f32", 20, 5, 3, 3)),
}


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.slow
def test_the_tuners_candidates_are_right(fresh, call, precision):
    """The tuner would exclude a wrong one, but it would be our fault all the same."""
    op, *args = CALLS[call](lambda dtype, *shape: weights(dtype, *shape, device=fresh)[0])
    options = {"precision": precision} if op in (cw.linear, cw.swiglu) else {}
    if precision == "fast" and not options:
        pytest.skip("it has the candidates of the exact case")
    (space,) = spaces_of(lambda: op(*args, **options))[1].values()
    workload, rng = MatmulWorkload(space.problem, fresh), random.Random(precision)
    seeds = list(space.seeds())
    for choice in rng.sample(seeds, min(3, len(seeds))):
        for _ in range(6):
            choice = rng.choice([choice, *space.neighbours(choice, (fresh.route,))])
        assert timing.Contender(workload, choice).excess() <= 1, choice


@pytest.fixture
def command(fresh, capsys):
    def command(*arguments, fails=False):
        assert bool(main([*map(str, arguments), "--route", fresh.route])) == fails
        printed = capsys.readouterr()
        assert fails or not printed.err  # no progress bar, since this is no terminal
        return printed[fails]

    return command


def test_the_tune_command_measures_for_real(command):
    out = command("tune", "--dtype", "q8_0", "--rows", 1, "--seconds", 1)
    assert " us" in out and "w=q8_0 M<=1" in out and "The results are in" in out


def test_the_bench_command(command):
    out = command("bench", "--dtype", "Q4_0", "--rows", 1, "--rows", 3, "-r", 1)
    rows = [line.split() for line in out.splitlines()[2:]]
    assert [row[:2] for row in rows] == [["q4_0", "1"], ["q4_0", "3"]]
    assert all(float(row[2]) > 0 and float(row[-1]) < 0.02 for row in rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench --rows 0", "--rows must be"),
        ("bench -r 0", "--repetitions must be"),
        ("bench --dtype q9", "q9"),
        ("bench --dtype i32", "not a format for weights"),
        ("bench --quantize q4_0", "is for a model"),
        ("tune model.gguf --rows 4", "do not go with a model"),
        ("tune --seconds 0", "seconds must be"),
    ],
)
def test_bad_options(command, arguments, message):
    assert message in command(*arguments.split(), fails=True)


@pytest.mark.parametrize("dtype", ["q4_0", "q6_k"])
@pytest.mark.parametrize("rms", [0.0219, 0.008])
def test_random_weights_keep_the_size_of_values_along_a_chain(dtype, rms):
    values = random_blocks(lookup(dtype), rms)[1] / rms
    assert (values**2).mean() == pytest.approx(1, abs=0.003)
    assert abs(values.mean()) < 0.001
