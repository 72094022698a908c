"""The scheduler with no device. A stand-in runner keeps in each slot the history that was written there."""

import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cera_wgpu.llm.generation.drafts import Drafter
from cera_wgpu.llm.generation.engine import Engine
from cera_wgpu.llm.generation.scheduler import Limits
from cera_wgpu.llm.generation.sequence import Sequence, Token

VOCABULARY = 3


def following(history):
    return zlib.crc32(bytes(history)) % VOCABULARY


def continued(ids, count):
    return continued([*ids, following(ids)], count - 1) if count else ids


class Runner:
    vocabulary = VOCABULARY
    device = SimpleNamespace(_stream=SimpleNamespace(flush=lambda: None))

    def __init__(self, limits):
        self.limits, self.slots, self.states, self.chosen, self.fed = limits, {}, {}, [], 0

    def forward(self, step):
        size = self.limits.page_size
        for copies in step.page_copies, step.state_copies:
            targets = [target for _, target in copies]
            assert len(set(targets)) == len(targets) and not {source for source, _ in copies} & set(targets)
        for source, target in step.page_copies:
            self.slots.update({(target, i): self.slots.get((source, i)) for i in range(size)})
        assert sum(len(span.ids) for span in step.spans) <= self.limits.tokens + 2 * self.limits.sequences
        assert max(step.rows, len(step.spans)) <= self.limits.sequences
        before, written = dict(self.slots), set()
        apart = all(len(span.ids) == 1 for span in step.spans)
        for span in step.spans:
            places = [(span.pages[i // size], i % size) for i in range(span.position + len(span.ids))]
            seen = [(before if apart else self.slots)[place] for place in places[: span.position]]
            history = seen[-1] if seen else ()
            assert seen == [history[: i + 1] for i in range(span.position)]
            for i, (id, place) in enumerate(zip(span.ids, places[span.position :])):
                history = self.slots[place] = (*history, id if id >= 0 else self.chosen[-1 - id])
                if (output := i - len(span.ids) + span.outputs) >= 0:
                    self.states[span.first_output + output] = history
            pages = {page for page, _ in places[span.position :]}
            assert not pages & written, "a page has two writers"
            written |= pages
            self.fed += len(span.ids)
        for source, target in step.state_copies:
            self.states[target] = self.states[source]

    def sample(self, rows, alternatives):
        chosen = self.chosen = [following(self.states[row]) for row in range(len(rows))]
        return lambda: [Token(id) for id in chosen]

    def score(self, row, ids, alternatives):
        return [Token(id, self.states[row + i]) for i, id in enumerate(ids)]


def engine_of(pages=8, size=4, sequences=4, tokens=16, drafter=None):
    limits = Limits(pages, size, sequences, tokens, 3)
    return Engine(Runner(limits), limits, pages * size, drafter)


def sometimes_right(prompts, counts):
    return [
        [(id + (len(p) % 3 == 0)) % VOCABULARY for id in continued(p, n)[len(p) :]]
        for p, n in zip(prompts, counts)
    ]


def check_books(engine):
    pool, running = engine.scheduler.pool, engine.scheduler.sequences[: engine.scheduler.running]
    used = [page for sequence in running for page in sequence.pages]
    assert all(page.users == used.count(page) for page in used)
    assert pool.available == pool.count - len(set(used))


# Few distinct ids and a common opening make prompts share much, and often be equal.
prompts = st.builds(
    lambda n, rest: [1] * n + rest, st.sampled_from([1, 8, 11]), st.lists(st.integers(0, 1), max_size=9)
)
requests = st.tuples(prompts, st.integers(0, 14), st.sampled_from([False, False, False, True]))
events = st.one_of(
    st.lists(requests, min_size=1, max_size=5), st.integers(0, 9), st.sampled_from(["step"] * 6 + ["ctrl-c"])
)


@settings(max_examples=400)
@given(
    st.lists(events, max_size=25),
    st.integers(5, 16),
    st.integers(1, 8),
    st.integers(1, 24),
    st.sampled_from(["plain", "ngram", "model"]),
)
def test_every_reply_is_right_no_page_leaks_and_nobody_starves(events, pages, sequences, tokens, draft):
    drafter = {"plain": None, "ngram": Drafter(None), "model": Drafter(sometimes_right)}[draft]
    engine, submitted = engine_of(pages, 4, sequences, tokens, drafter), []
    for event in events:
        if isinstance(event, list):
            submitted += (new := [Sequence(ids, count, scores=scores) for ids, count, scores in event])
            engine.submit(new)
        elif isinstance(event, int):
            engine.cancel(submitted[event : event + 1])
        elif event == "ctrl-c":
            engine._interrupted = True
        for _ in range(2):
            engine.step()
            check_books(engine)
    for sequence in submitted:  # each in turn is the earliest, and then takes no longer than it would alone
        for _ in range(2 * (sequence.prompt_length + sequence.max_tokens) + 4):
            if not sequence.finish:
                engine.step()
                check_books(engine)
        assert sequence.finish in ("length", "cancelled"), sequence.error
        prompt = sequence.ids[: sequence.prompt_length]
        assert sequence.ids == continued(prompt, len(sequence.tokens))
        if sequence.finish == "length":
            assert len(sequence.tokens) == sequence.max_tokens
            histories = [(prompt[i + 1], tuple(prompt[: i + 1])) for i in range(sequence.wanted)]
            assert [token[:2] for token in sequence.prompt_tokens] == histories
    assert not engine.step()
    assert engine.scheduler.pool.available == pages


def test_a_common_start_is_computed_once():
    engine, start = engine_of(pages=20, tokens=64), [1, 2, 0] * 4
    engine.run([Sequence([*start, i, i], 1) for i in range(3)])
    assert engine.runner.fed == len(start) + 3 * 2


@pytest.mark.parametrize("length", [3, 8, 13])
def test_a_repeated_call_computes_no_prompt_and_decodes_in_the_same_steps(length):
    engine, rows = engine_of(pages=40, tokens=10), []
    sample = engine.runner.sample
    engine.runner.sample = lambda settings, top: rows.append(len(settings)) or sample(settings, top)
    for _ in range(2):
        rows.clear()
        before = engine.runner.fed
        engine.run([Sequence([id] * length, 5) for id in (0, 1, 1, 2)])
        assert list(filter(None, rows)) == [4] * 5
    assert engine.runner.fed - before == 4 * 4


def test_one_sequences_failure_is_its_own():
    class Broken:
        def mask(self):
            return np.zeros(1 // 0)

    engine = engine_of()
    good, bad, deaf = (
        Sequence([1], 5),
        Sequence([2], 5, constraint=Broken()),
        Sequence([0], 5, listener=lambda t: t and 1 // 0),
    )
    with pytest.raises(ZeroDivisionError):
        engine.run([good, deaf, bad])
    assert (good.ids, bad.finish, deaf.finish) == (continued([1], 5), "error", "error")
    assert engine.scheduler.pool.available == 8


@pytest.mark.parametrize(("right", "most_steps", "most_guesses"), [(True, 30, 200), (False, 200, 12)])
def test_drafts_grow_when_right_and_pause_when_wrong(right, most_steps, most_guesses):
    def guess(prompts, counts):
        return [
            [(id + (not right)) % VOCABULARY for id in continued(p, n)[len(p) :]]
            for p, n in zip(prompts, counts)
        ]

    engine = engine_of(pages=64, sequences=16, drafter=Drafter(guess))
    engine.run([sequence := Sequence([1], 200)])
    assert sequence.ids == continued([1], 200)
    assert engine.steps <= most_steps and engine.drafter.guessed <= most_guesses
