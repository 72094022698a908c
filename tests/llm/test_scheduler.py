"""The scheduler with no device. A stand-in runner keeps in each slot the history that was written there."""

import sys
import zlib
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cera_wgpu import LimitError
from cera_wgpu.llm.generation.drafts import Drafter
from cera_wgpu.llm.generation.engine import Engine
from cera_wgpu.llm.generation.scheduler import JUST_BEGUN, SHARED_STEP_TOKENS
from cera_wgpu.llm.generation.sequence import Sequence, Token
from cera_wgpu.llm.generation.step import Limits
from cera_wgpu.model_ops.batch import NO_SLOT
from cera_wgpu.model_ops.images import Image, Tile, overlaps

VOCABULARY = 3


def following(history):
    return zlib.crc32(bytes(history)) % VOCABULARY


def rotated(ids, second):
    return tuple(id + 10 * second for id in ids)


def continued(ids, count, switch=0):
    return (
        continued([*ids, following(rotated(ids, 0 < switch < len(ids)))], count - 1, switch) if count else ids
    )


class Runner:
    vocabulary = VOCABULARY
    device = SimpleNamespace(stream=SimpleNamespace(flush=lambda: None))

    def __init__(self, limits):
        self.limits, self.states, self.chosen, self.fed = limits, {}, [], 0
        self.cache, self.window_cache, self.slots = {}, {}, {NO_SLOT: ()}

    def forward(self, step):
        limits, size = self.limits, self.limits.page_size
        for copies in step.page_copies, step.window_copies, step.state_copies:
            targets = [target for _, target in copies]
            assert len(set(targets)) == len(targets) and not {source for source, _ in copies} & set(targets)
        for cache, copies in (self.cache, step.page_copies), (self.window_cache, step.window_copies):
            for source, target in copies:
                cache.update({(target, i): cache.get((source, i)) for i in range(size)})
        assert sum(len(span.ids) for span in step.spans) <= limits.tokens + 2 * limits.sequences
        assert max(step.rows, len(step.spans)) <= limits.sequences
        histories = self.attend(step.spans, self.cache, [span.pages for span in step.spans], 1 << 30)
        if limits.window:
            tables = [span.window_pages for span in step.spans]
            assert self.attend(step.spans, self.window_cache, tables, limits.window) == histories
            assert all(len(span.pages) == len(span.window_pages) for span in step.spans)
        if limits.slots:
            self.recur(step.spans, histories)
        for span, its in zip(step.spans, histories):
            self.states.update(enumerate(its[len(its) - span.outputs :], span.first_output))
            self.fed += len(span.ids)
        for source, target in step.state_copies:
            self.states[target] = self.states[source]

    def attend(self, spans, cache, tables, window):
        """Returns the history after each token. An id is 10 higher in it if it met the second RoPE."""
        size, before, written, histories = self.limits.page_size, dict(cache), set(), []
        apart = all(len(span.ids) == 1 for span in spans)
        for span, table in zip(spans, tables):
            first = max(span.start + 1 - window, 0)
            places = [(table[i // size], i % size) for i in range(span.start + len(span.ids))]
            seen = [(before if apart else cache)[place] for place in places[first : span.start]]
            history = seen[-1] if seen else ()
            assert seen == [history[: i + 1] for i in range(first, span.start)]
            histories.append([])
            for id, place in zip(span.ids, places[span.start :]):
                id = id if id >= 0 else self.chosen[-1 - id]
                history = cache[place] = (*history, id + 10 * bool(span.position_offset))
                histories[-1].append(history)
            pages = {page for page, _ in places[span.start :]}
            assert not pages & written, "a page has two writers"
            written |= pages
        for span, table, its in zip(spans, tables, histories):  # all tokens are written before any attends
            for i in range(max(span.start + 1 - window, 0), len(its[-1])):
                assert cache[table[i // size], i % size] == its[-1][: i + 1]
        return histories

    def recur(self, spans, histories):
        stores = [slot for span in spans for slot in span.stores.values()]
        assert len(set(stores)) == len(stores) and set(stores) <= set(range(self.limits.slots))
        for span, its in zip(spans, histories):
            assert self.slots[span.source] == its[0][:-1]
            assert span.source not in stores or span.stores[len(its) - 1] == span.source
            self.slots.update({slot: its[offset] for offset, slot in span.stores.items()})

    def sample(self, rows, alternatives):
        chosen = self.chosen = [following(self.states[row]) for row in range(len(rows))]
        return lambda: [Token(id) for id in chosen]

    def score(self, row, ids, alternatives):
        return [Token(id, self.states[row + i]) for i, id in enumerate(ids)]


def engine_of(pages=8, size=4, sequences=4, tokens=16, drafter=None, **layers):
    limits = Limits(pages, size, sequences, tokens, 3, **layers)
    return Engine(Runner(limits), limits, pages * size, drafter)


def sometimes_right(sequences, counts):
    return [
        [(id + (len(p) % 3 == 0)) % VOCABULARY for id in continued(p, n)[len(p) :]]
        for p, n in zip((s.ids for s in sequences), counts)
    ]


def check_counts(engine):
    pages, *others = engine.scheduler.cache.kinds
    pool, used = pages.pool, [page for sequence in engine.scheduler.running for page in sequence.table.pages]
    assert all(page.users == used.count(page) for page in used)
    assert pool.available == pool.count - len(set(used))
    if count := engine.scheduler.limits.window_pages:
        held = {others[0].numbers[page] for page in used if others[0].users[page]}
        assert others[0].available == count - len(held) and held <= set(range(count))


# Few distinct ids and a common opening make prompts share much, and often be equal.
prompts = st.builds(
    lambda n, rest: [1] * n + rest, st.sampled_from([1, 8, 11]), st.lists(st.integers(0, 1), max_size=9)
)
requests = st.tuples(prompts, st.integers(0, 14), st.sampled_from([False, False, False, True]))
events = st.one_of(
    st.lists(requests, min_size=1, max_size=5), st.integers(0, 9), st.sampled_from(["step"] * 6 + ["ctrl-c"])
)
windows = st.builds(
    lambda window, spare: {"window": window, "window_pages": -(-window // 4) + 2 + spare},
    st.integers(2, 11),
    st.integers(0, 8),
)
layers = st.builds(
    lambda window, slots, switch: window | {"slots": slots, "short_context": switch},
    st.just({}) | windows,
    st.just(0) | st.integers(2, 12),
    st.sampled_from([0, 0, 9, 12]),
)


@settings(max_examples=600)
@given(
    st.lists(events, max_size=25),
    st.integers(5, 16),
    st.integers(1, 8),
    st.integers(1, 24),
    st.sampled_from(["plain", "ngram", "model"]),
    layers,
)
def test_every_reply_is_right_no_page_leaks_and_nobody_starves(
    events, pages, sequences, tokens, draft, layers
):
    drafter = {"plain": None, "ngram": Drafter(None), "model": Drafter(sometimes_right)}[draft]
    engine, submitted = engine_of(pages, 4, sequences, tokens, drafter, **layers), []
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
            check_counts(engine)
    for _ in range(sum(2 * (s.prompt_length + s.max_tokens) + 4 for s in submitted if not s.finish) + 1):
        left = engine.step()  # all together take no longer than they would one after another
        check_counts(engine)
        if not left:
            break
    for sequence in submitted:
        assert sequence.finish in ("length", "cancelled"), sequence.error
        prompt = sequence.ids[: sequence.prompt_length]
        assert sequence.ids == continued(prompt, len(sequence.tokens), layers["short_context"])
        if sequence.finish == "length":
            assert len(sequence.tokens) == sequence.max_tokens
            seen = rotated(prompt, 0 < layers["short_context"] < len(prompt))
            histories = [(prompt[i + 1], seen[: i + 1]) for i in range(sequence.readout.wanted)]
            assert [token[:2] for token in sequence.prompt_tokens] == histories
    assert not engine.step()
    assert engine.scheduler.cache.pages.pool.available == pages
    check_counts(engine)


class SeeingRunner(Runner):
    def forward(self, step):
        """An image's tokens have the id 0, and enter the history as its key."""
        for span in step.spans:
            stop = span.start + len(span.ids)
            for image, indexes in overlaps(span.images, span.start, stop):
                assert stop >= image.stop or not self.limits.whole_image
                span.ids[indexes.start - span.start : indexes.stop - span.start] = [-image.key] * len(indexes)
        super().forward(step)


def with_images(pieces, count):
    """A piece above 2 is an image of as many tokens."""
    ids, images = [], []
    for piece in pieces:
        if piece > 2:
            images.append(Image(len(ids), len(ids) + piece, Tile(None, 1, piece), -piece))
        ids += [0] * piece if piece > 2 else [piece]
    return Sequence(ids, count, images=tuple(images))


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.lists(st.sampled_from([0, 1, 5, 6]), min_size=1, max_size=4), st.integers(1, 6)),
        max_size=8,
    ),
    st.integers(8, 16),
    st.integers(6, 14),
    st.sampled_from([0, 6]),
    st.sampled_from([{}, {"slots": 5}, {"window": 3, "window_pages": 5}, {"window": 8, "window_pages": 7}]),
)
def test_images_share_pages_only_with_themselves_and_can_be_kept_whole(
    requests, pages, tokens, whole, layers
):
    limits = Limits(pages, 4, 4, tokens, 3, whole_image=whole, **layers)
    engine, sequences = (
        Engine(SeeingRunner(limits), limits, pages * 4),
        [with_images(*each) for each in requests],
    )
    for sequence in sequences:
        engine.submit([sequence])
        engine.step()
    assert not all(engine.step() for _ in range(60 * len(sequences) + 1))
    for (pieces, count), sequence in zip(requests, sequences):
        prompt = [id for piece in pieces for id in [piece] * (piece if piece > 2 else 1)]
        assert sequence.finish == "length", sequence.error
        assert [token.id for token in sequence.tokens] == continued(prompt, count)[len(prompt) :]


@pytest.mark.parametrize("layers", [{"slots": 4}, {"window": 6, "window_pages": 12}], ids=str)
@pytest.mark.parametrize(("dropped", "most"), [(0, 4), (6, 4), (9, 15)])
def test_a_chats_next_turn_does_not_compute_its_history(layers, dropped, most):
    """A template can drop the reply's reasoning, and with it the prompt's last tokens."""
    engine = engine_of(pages=40, **layers)
    engine.run([first := Sequence([1, 2, 0] * 20, 6)])
    before, prompt = engine.runner.fed, [*first.ids[: 66 - dropped], 1, 1, 1]
    engine.run([second := Sequence(prompt, 1)])
    assert second.ids == continued(prompt, 1) and engine.runner.fed - before <= most


def test_a_recurrent_model_keeps_a_checkpoint_where_prompts_part():
    engine, sequences = engine_of(pages=60, slots=8), [Sequence([1] * 20 + [i] * 30, 1) for i in (0, 2)]
    sequences.append(Sequence([1] * 20 + [0, 2] * 9, 1))
    for sequence in sequences:
        engine.run([sequence])
    assert [sequence.reused for sequence in sequences] == [0, 0, 20]


def test_a_window_layer_needs_only_its_window():
    engine = engine_of(pages=100, window=6, window_pages=4)
    engine.run([sequence := Sequence([1, 2] * 100, 150)])
    assert sequence.ids == continued([1, 2] * 100, 150) and engine.runner.fed == 349


def test_a_common_start_is_computed_once():
    engine, start = engine_of(pages=20, tokens=64), [1, 2, 0] * 4
    engine.run([Sequence([*start, i, i], 1) for i in range(3)])
    assert engine.runner.fed == len(start) + 3 * 2


@pytest.mark.parametrize("layers", [{}, {"slots": 16}, {"window": 6, "window_pages": 30}], ids=str)
def test_only_equal_cache_keys_share(layers):
    engine, prompt = engine_of(pages=60, tokens=64, **layers), [1, 2, 0] * 6
    engine.run(together := [Sequence(prompt, 1, cache_key=key) for key in ("a", "b")])
    assert (engine.steps, engine.runner.fed) == (1, 36)
    for key in "c", None, "a":
        engine.run([sequence := Sequence(prompt, 1, cache_key=key)])
        together.append(sequence)
    assert [sequence.reused for sequence in together] == [0, 0, 0, 0, 18]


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


def started(engine, prompt, count, tokens):
    engine.submit([sequence := Sequence(prompt, count)])
    engine.wait(sequence, tokens)
    return sequence


@pytest.mark.parametrize(("written", "computed"), [(JUST_BEGUN, SHARED_STEP_TOKENS - 1), (1, 600)])
def test_a_long_prompt_takes_smaller_steps_while_another_reply_is_under_way(written, computed):
    engine = engine_of(pages=40, size=32, tokens=1024)
    started(engine, [1], 9, written)
    engine.submit([long := Sequence([2] * 600, 1)])
    engine.step()
    assert long.computed == computed


def test_a_running_replys_whole_pages_are_shared():
    engine = engine_of(pages=20)
    running = started(engine, [1], 30, 14)
    assert started(engine, [*running.ids[:12], 2, 2, 2], 1, 1).reused >= 12 and not running.finish


def test_a_prompt_leaves_a_page_for_each_running_sequence():
    engine = engine_of(pages=4)
    first = started(engine, [1], 6, 1)
    started(engine, [2] * 12, 1, 1)
    assert first.finish and engine.runner.fed == 6 + 12


def test_a_caller_with_many_prompts_does_not_starve_another():
    engine = engine_of(pages=16)
    engine.submit(many := [Sequence([i % 3, i // 3 % 3], 4) for i in range(200)])
    engine.step()
    engine.run([late := Sequence([2, 2, 2], 4)])
    assert late.ids == continued([2, 2, 2], 4) and sum(bool(s.finish) for s in many) <= 8


def test_a_step_does_not_look_at_all_who_wait():
    looked = set()

    class Watched(Sequence):
        def __getattribute__(self, name):
            looked.add(self)
            return super().__getattribute__(name)

    engine = engine_of()
    engine.submit([Watched([i % 3], 2) for i in range(1000)])
    looked.clear()
    for _ in range(10):
        engine.step()
    assert 0 < len(looked) < 40


def test_ctrl_c_at_any_bytecode_of_cancel_leaves_the_engine_usable():
    engine = engine_of()
    for at in range(60):
        left = iter(range(at, -999, -1))

        def trace(frame, event, argument, left=left):
            frame.f_trace_opcodes = True
            if event == "opcode" and frame.f_code is Engine.cancel.__code__ and not next(left):
                raise KeyboardInterrupt
            return trace

        engine.submit([sequence := Sequence([1], 3)])
        engine.step()
        with suppress(KeyboardInterrupt):
            sys.settrace(trace)
            engine.cancel([sequence])
        sys.settrace(None)
        assert not engine._lock.locked()
        engine.run([sequence := Sequence([2], 3)])
        assert sequence.ids == continued([2], 3)


def test_one_sequence_stays_within_the_trained_context():
    limits = Limits(16, 4, 4, 16, 3)
    engine = Engine(Runner(limits), limits, 64, trained=10)
    engine.run([sequence := Sequence([1] * 6, 50)])
    assert (len(sequence.tokens), sequence.finish) == (5, "length")
    with pytest.raises(LimitError, match="11 tokens is longer than the trained context of 10"):
        engine.run([Sequence([1] * 11, 1)])


def test_one_sequences_failure_is_its_own():
    class Broken:
        def mask(self):
            return np.zeros(1 // 0)

    engine = engine_of()
    good, bad, deaf = (
        Sequence([1], 5),
        Sequence([2], 5, constraint=Broken()),
        Sequence([0], 5, listener=lambda token: 1 // 0),
    )
    with pytest.raises(ZeroDivisionError):
        engine.run([good, deaf, bad])
    assert (good.ids, bad.finish, deaf.finish) == (continued([1], 5), "error", "error")
    assert engine.scheduler.cache.pages.pool.available == 8


@pytest.mark.parametrize(("right", "most_steps", "most_guesses"), [(True, 30, 200), (False, 200, 12)])
def test_drafts_grow_when_right_and_pause_when_wrong(right, most_steps, most_guesses):
    def guess(sequences, counts):
        return [
            [(id + (not right)) % VOCABULARY for id in continued(p, n)[len(p) :]]
            for p, n in zip((s.ids for s in sequences), counts)
        ]

    engine = engine_of(pages=64, sequences=16, drafter=Drafter(guess))
    engine.run([sequence := Sequence([1], 200)])
    assert sequence.ids == continued([1], 200)
    assert engine.steps <= most_steps and engine.drafter.guessed <= most_guesses
