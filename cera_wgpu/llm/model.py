"""A loaded model: text in, text out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any, TypeAlias, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError, RowIndexError, ShapeError
from cera_wgpu.formats import host
from cera_wgpu.llm.generation.engine import Engine
from cera_wgpu.llm.generation.sampling import Sampling, whole_number
from cera_wgpu.llm.generation.sequence import Sequence as Job
from cera_wgpu.llm.text import streaming
from cera_wgpu.llm.text.chat import rendered
from cera_wgpu.llm.text.tokenizer import Tokenizer
from cera_wgpu.runtime.device import Device
from cera_wgpu.tuning.report import Report

Ids: TypeAlias = list[int] | tuple[int, ...] | range | NDArray[np.integer[Any]]
Stop: TypeAlias = str | Iterable[str] | None


class Options(TypedDict, total=False):
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    stop: Stop
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    logprobs: int | None


@dataclass(frozen=True)
class Reply:
    """What `complete` gives for one prompt."""

    text: str
    ids: list[int]
    finish: str
    prompt_tokens: int
    logprobs: list[float | None] | None = None
    top_logprobs: list[dict[int, float] | None] | None = None


@dataclass
class Usage:
    """The course of one generation, for the command line to report."""

    prompt: int = 0
    reused: int = 0  # of the prompt's tokens, from the KV cache
    started: float = 0.0
    times: list[float] = field(default_factory=list)  # at which each new token arrived
    cut_off: bool = False  # by max_tokens or the context


class Model:
    """What `load` returns."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer | None, ends: frozenset[int]) -> None:
        self._engine, self._tokenizer, self._ends = engine, tokenizer, ends
        self._usage = Usage()

    @property
    def context(self) -> int:
        """The tokens that the KV cache has room for."""
        return self._engine.context

    @property
    def device(self) -> Device:
        return self._engine.device

    def __repr__(self) -> str:
        return f"Model(vocabulary={self._engine.vocabulary}, context={self.context})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise FormatError("a Model cannot be pickled or copied; call load in each process")

    def tokenize(self, text: str) -> list[int]:
        """Special tokens in the text are parsed, and none is added."""
        return self._text().encode(_checked_text(text))

    def detokenize(self, ids: Ids) -> str:
        """Special tokens are spelled out."""
        return self._text().decode(self._checked_ids(ids))

    def logits(self, ids: Ids) -> NDArray[np.float32]:
        """The next token's logits after each of the ids, from an empty context: (len(ids), vocabulary)."""
        prompt = self._checked_ids(ids)
        logits = np.empty((min(len(prompt), self.context), self._engine.vocabulary), np.float32)
        self._engine.run([Job(prompt, 0, logits=logits)] if prompt else [])
        return logits

    def complete(
        self,
        prompts: Sequence[Any],
        max_tokens: int | None = 128,
        temperature: float = 0,
        **options: Unpack[Options],
    ) -> list[Reply]:
        """Returns a Reply for each prompt, in order. They are computed together."""
        count, sampling, stops = checked_options(max_tokens, temperature, **options)
        jobs = []
        for i, prompt in enumerate(prompts):
            ids = self._text().prompt(prompt) if isinstance(prompt, str) else self._checked_ids(prompt)
            seeded = replace(sampling, seed=None if sampling.seed is None else sampling.seed + i)
            jobs.append(Job(ids, self.context if count is None else count, seeded, ends=self._ends))
        self._engine.run(jobs)
        replies = []
        for job in jobs:
            tokens = [token for token in job.tokens if token.id not in self._ends]
            ids, wanted = [token.id for token in tokens], sampling.logprobs is not None
            text = (
                "".join(streaming.characters(self._tokenizer, ids, stops, False)) if self._tokenizer else ""
            )
            logprobs = [token.logprob for token in tokens] if wanted else None
            top = [token.alternatives for token in tokens] if wanted else None
            replies.append(Reply(text, ids, str(job.finish), job.prompt_length, logprobs, top))
        return replies

    @overload
    def generate(
        self, prompt: str, max_tokens: int | None = ..., temperature: float = ..., **options: Unpack[Options]
    ) -> str: ...
    @overload
    def generate(
        self, prompt: Ids, max_tokens: int | None = ..., temperature: float = ..., **options: Unpack[Options]
    ) -> list[int]: ...
    def generate(
        self,
        prompt: str | Ids,
        max_tokens: int | None = 128,
        temperature: float = 0,
        **options: Unpack[Options],
    ) -> str | list[int]:
        """All that `stream` gives for the same arguments: the new text, or the new ids."""
        if isinstance(prompt, str):
            return "".join(self.stream(prompt, max_tokens, temperature, **options))
        return list(self.stream(prompt, max_tokens, temperature, **options))

    @overload
    def stream(
        self, prompt: str, max_tokens: int | None = ..., temperature: float = ..., **options: Unpack[Options]
    ) -> Iterator[str]: ...
    @overload
    def stream(
        self, prompt: Ids, max_tokens: int | None = ..., temperature: float = ..., **options: Unpack[Options]
    ) -> Iterator[int]: ...
    def stream(
        self,
        prompt: str | Ids,
        max_tokens: int | None = 128,
        temperature: float = 0,
        **options: Unpack[Options],
    ) -> Iterator[str] | Iterator[int]:
        """Continues a text with pieces of text, or ids with ids.

        The options are `top_k=0`, `top_p=1.0`, `min_p=0.0`, `seed=None` and `stop=None`.
        """
        count, sample, stops = checked_options(max_tokens, temperature, **options)
        if isinstance(prompt, str):
            return self._reply(prompt, count, sample, stops, fresh=not prompt)
        if stops:
            raise FormatError("stop strings need a prompt that is text, not ids")
        return self._continuation(self._checked_ids(prompt), count, sample)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        max_tokens: int | None = 128,
        temperature: float = 0,
        **options: Unpack[Options],
    ) -> Iterator[str]:
        """Streams the assistant's next turn. Each message has a "role" and a "content"."""
        count, sample, stops = checked_options(max_tokens, temperature, **options)
        return self._reply(rendered(self._text(), messages), count, sample, stops, fresh=True)

    def tune(self, *, seconds: float = 60.0, progress: bool = True) -> Report:
        """Searches for the fastest kernels for this model's shapes on its device, and stores them."""
        return self._engine.tune(seconds=seconds, progress=progress)

    def _text(self) -> Tokenizer:
        if self._tokenizer is None:
            raise FormatError(
                "this model has no tokenizer (a GGUF vocabulary or tokenizer.json), so it takes only ids"
            )
        return self._tokenizer

    def _checked_ids(self, ids: Ids) -> list[int]:
        if isinstance(ids, str | bytes):
            raise FormatError(f"expected token ids, got {type(ids).__name__}; tokenize turns a str into ids")
        array, vocabulary = host.numbers(ids), self._engine.vocabulary
        if array.ndim != 1:
            raise ShapeError(f"token ids have one axis, got shape {array.shape}")
        if array.size and array.dtype.kind not in "iu":
            raise FormatError(f"token ids are integers, got {array.dtype}")
        if (outside := array[(array < 0) | (array >= vocabulary)]).size:
            raise RowIndexError(f"token id {outside[0]} is outside the vocabulary of {vocabulary}")
        return [int(id) for id in array.tolist()]

    def _reply(
        self, prompt: str, count: int | None, sample: Sampling, stops: tuple[str, ...], fresh: bool
    ) -> Iterator[str]:
        """`fresh` says that the reply is a text of its own, and does not continue a sentence."""
        tokenizer = self._text()
        ids = self._continuation(tokenizer.prompt(_checked_text(prompt)), count, sample)
        strip = fresh and tokenizer.space_prefix
        return streaming.until(stops, streaming.characters(tokenizer, ids, stops, strip))

    def _continuation(self, prompt: list[int], count: int | None, sample: Sampling) -> Iterator[int]:
        """Bad arguments raise here, and the work starts with the first `next`."""
        job = Job(prompt, self.context if count is None else count, sample, ends=self._ends)
        self._engine.check(job)

        def until_end() -> Iterator[int]:
            usage = self._usage = Usage(len(prompt), 0, perf_counter())
            for token in self._engine.stream(job):
                usage.times.append(perf_counter())
                usage.reused = job.reused
                if token.id in self._ends:
                    return
                yield token.id
            usage.cut_off = True

        return until_end()


def checked_options(
    max_tokens: int | None, temperature: float, *, stop: Stop = None, **sampling: Any
) -> tuple[int | None, Sampling, tuple[str, ...]]:
    count = None if max_tokens is None else whole_number("max_tokens", max_tokens)
    return count, Sampling(temperature, **sampling), streaming.stop_strings(stop)


def _checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise FormatError(f"expected a str, got a {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise FormatError(f"the text is not valid Unicode: {error}") from None
    return text
