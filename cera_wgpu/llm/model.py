"""A loaded model: text in, text out."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError, ShapeError
from cera_wgpu.llm.background import Background
from cera_wgpu.llm.base import Ids, LoadedModel
from cera_wgpu.llm.generation import sequence
from cera_wgpu.llm.generation.engine import Engine, Load
from cera_wgpu.llm.loading.files import ModelFiles
from cera_wgpu.llm.loading.plan import Plan
from cera_wgpu.llm.options import Checked, Options, Tools, checked_options
from cera_wgpu.llm.perplexity import perplexity
from cera_wgpu.llm.prompts import Prompter
from cera_wgpu.llm.recommended import recommended_sampling
from cera_wgpu.llm.reply import Generation, Reply, Update
from cera_wgpu.llm.text.chat.prompt import chat_parts
from cera_wgpu.llm.text.tokenizers.tokenizer import Tokenizer, checked_text
from cera_wgpu.llm.text.typed import tools_as_dicts
from cera_wgpu.tuning.report import Report

Messages: TypeAlias = Sequence[Mapping[str, Any]]


# Of one `acomplete`. Queueing more together would hold up the event loop, and fill no more of a step.
QUEUED_AT_ONCE = 256


class Model(LoadedModel):
    """What `load` returns. Threads and coroutines can share one, and their replies are computed together.

    Its `context` is the number of tokens that the KV cache has room for, which all sequences share.
    """

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer | None,
        ends: frozenset[int],
        files: ModelFiles | None = None,
        plan: Plan | None = None,
    ) -> None:
        devices = [stage.device for stage in engine.runner.stages]
        super().__init__(devices, engine.vocabulary, plan or Plan(engine.context, (), 0), files)
        self.engine, self.tokenizer, self.ends = engine, tokenizer, ends
        self._blind = files.checkpoint.blind if files else ""
        self._prompter, self._background = Prompter(engine, tokenizer, ends, self._blind), Background(engine)

    @property
    def prompter(self) -> Prompter:
        """What checks and tokenizes prompts. Every use starts here, so a closed model raises."""
        self._check_open()
        return self._prompter

    def _release(self) -> None:
        self._prompter.sight = None  # which holds the tower's weights
        self.engine.close()

    def tokenize(self, text: str) -> list[int]:
        """Returns the text's ids. Special tokens in it are parsed, and none is added."""
        return self.prompter.needed_tokenizer().encode(checked_text(text))

    def detokenize(self, ids: Ids) -> str:
        """Returns the text of the ids, with special tokens spelled out."""
        return self.prompter.needed_tokenizer().decode(self.prompter.checked_ids(ids))

    def chat_ids(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        variables: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Returns the ids that a chat sends to the model. An image's tokens all show one id."""
        return self.prompter.chat_ids(messages, tools_as_dicts(tools), variables, continue_final_message)

    def set_chat_template(self, template: str) -> None:
        """Has later chats use this Jinja template in place of the model's own. `save` keeps the model's."""
        tokenizer = replace(self.prompter.needed_tokenizer(), chat_template=template, tool_template="")
        chat_parts(tokenizer, [{"role": "user", "content": "Hi"}])  # so that a fault in it raises now
        self.tokenizer, self._prompter = tokenizer, Prompter(self.engine, tokenizer, self.ends, self._blind)

    def logits(self, ids: Ids, *, lora: str | None = None) -> NDArray[np.float32]:
        """Returns the next token's logits after each of the ids, as a (len(ids), vocabulary) array."""
        prompt, adapter = self.prompter.checked_ids(ids), self.prompter.adapter(lora)
        logits = np.empty((min(len(prompt), self.engine.longest), self.engine.vocabulary), np.float32)
        self.engine.run([sequence.Sequence(prompt, 0, logits=logits, adapter=adapter)] if prompt else [])
        return logits

    def perplexity(self, text: str, *, lora: str | None = None) -> float:
        """Returns e to the mean negative log-probability of the text's tokens, but for the first.

        A text that is longer than the context is scored in windows that overlap by half.
        """
        tokenizer = self.prompter.needed_tokenizer()
        ids = tokenizer.prompt(checked_text(text))
        return perplexity(
            self.engine,
            ids,
            bos=ids[:1] == [tokenizer.bos] and tokenizer.add_bos,
            adapter=self.prompter.adapter(lora),
        )

    def embed(
        self, texts: Iterable[str | Ids], *, truncate: bool = False, prompt_name: str | None = None
    ) -> NDArray[np.float32]:
        """Raises, since vectors take an `EmbeddingModel`."""
        raise FormatError(
            "this model generates text and gives no embeddings; load an embedding model for those"
        )

    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> NDArray[np.float32]:
        """Raises, since scores take an `EmbeddingModel`."""
        raise FormatError(
            "this model generates text and is no reranker; load a cross-encoder or Qwen3-Reranker"
        )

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
        """Returns all that `stream` gives for the same arguments: the new text, or the new ids."""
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
        """Returns an iterator that continues a text with pieces of text, or ids with ids.

        The options are `top_k=0`, `top_p=1.0`, `min_p=0.0`, `seed=None`, `repetition_penalty=1.0`,
        `presence_penalty=0`, `frequency_penalty=0`, `logit_bias=None`, `stop=None`, `schema=None`,
        `regex=None` and `lora=None`.
        """
        generation = self._continuation(prompt, checked_options(max_tokens, temperature, **options))
        if isinstance(prompt, str):
            return self._pieces(generation)
        return (token.id for token in self.engine.stream(generation.sequence) if token.id not in self.ends)

    def chat(
        self,
        messages: Messages,
        max_tokens: int | None = 128,
        temperature: float = 0,
        **options: Unpack[Options],
    ) -> Iterator[str]:
        """Returns the assistant's next turn as an iterator of text. `complete` also separates its parts.

        The messages have OpenAI's shapes. The options are those of `stream`, and `tools=None`,
        `tool_choice="auto"`, `variables=None` and `continue_final_message=False`.
        """
        return self._pieces(self._turn(messages, checked_options(max_tokens, temperature, **options)))

    def complete(
        self,
        prompts: Iterable[str | Ids | Messages],
        max_tokens: int | None = 128,
        temperature: float = 0,
        **options: Unpack[Options],
    ) -> list[Reply]:
        """Returns a Reply for each prompt, in order. They are computed together.

        Each prompt is a text, a list of ids or a list of messages. The options are those of `chat`, and
        `logprobs=None`, the number of alternatives to report. With a seed, prompt i uses `seed + i`.
        `lora` can be a list, with a name or None for each prompt.
        """
        generations = self.prepare(prompts, checked_options(max_tokens, temperature, **options))
        self.engine.run([generation.sequence for generation in generations])
        return [generation.reply() for generation in generations]

    @overload
    def astream(
        self, prompt: str, max_tokens: int | None = ..., temperature: float = ..., **options: Unpack[Options]
    ) -> AsyncGenerator[str, None]: ...
    @overload
    def astream(
        self, prompt: Ids, max_tokens: int | None = ..., temperature: float = ..., **options: Unpack[Options]
    ) -> AsyncGenerator[int, None]: ...
    def astream(
        self,
        prompt: str | Ids,
        max_tokens: int | None = 128,
        temperature: float = 0,
        **options: Unpack[Options],
    ) -> AsyncGenerator[Any, None]:
        """As `stream`, for `async for`. Cancelling, closing or dropping it stops the reply."""
        checked = checked_options(max_tokens, temperature, **options)
        shown = _texts if isinstance(prompt, str) else self._ids
        return self._apieces(lambda: self._continuation(prompt, checked), shown)

    def achat(
        self,
        messages: Messages,
        max_tokens: int | None = 128,
        temperature: float = 0,
        **options: Unpack[Options],
    ) -> AsyncGenerator[str, None]:
        """As `chat`, for `async for`. Cancelling, closing or dropping it stops the reply."""
        checked = checked_options(max_tokens, temperature, **options)
        return self._apieces(lambda: self._turn(messages, checked), _texts)

    async def acomplete(
        self,
        prompts: Iterable[str | Ids | Messages],
        max_tokens: int | None = 128,
        temperature: float = 0,
        **options: Unpack[Options],
    ) -> list[Reply]:
        """As `complete`, while the event loop goes on. Cancelling it stops the replies."""
        checked = checked_options(max_tokens, temperature, **options)
        generations = await asyncio.to_thread(self.prepare, prompts, checked)
        async for _ in self.arun(generations, QUEUED_AT_ONCE):
            pass
        return await asyncio.to_thread(lambda: [generation.reply() for generation in generations])

    def prepare(
        self,
        prompts: Iterable[str | Ids | Messages],
        options: Checked,
        *,
        n: int = 1,
        parallel_calls: bool = True,
        scores_prompts: bool = False,
    ) -> list[Generation]:
        """Checks and tokenizes prompts as `complete` does, and returns `n` replies to each, for `arun`.

        Without `parallel_calls`, a reply has one tool call at most. With `scores_prompts`, the prompts' own
        tokens get log-probabilities too.
        """
        several = isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping)
        given = list(prompts) if several else []
        if not several or any(isinstance(prompt, Mapping | int | np.integer) for prompt in given):
            raise FormatError("complete takes a list of prompts, so put a single prompt in a list")
        if given and not any(map(_is_chat, given)):
            options.refuse_chat_options()
        prompter, generations = self.prompter, list[Generation]()
        loras = options.lora if isinstance(options.lora, list | tuple) else [options.lora] * len(given)
        if len(loras) != len(given):
            raise FormatError(
                f"lora has {len(loras)} names for {len(given)} prompts; give None for no adapter"
            )
        for number, (one, lora) in enumerate(zip(given, loras)):
            options = options if lora is options.lora else replace(options, lora=lora)
            try:
                is_chat = _is_chat(one)
                prompt = (
                    prompter.chat(one, options, parallel_calls) if is_chat else prompter.plain(one, options)
                )
                for index in range(number * n, (number + 1) * n):
                    generations.append(prompter.generation(prompt, options, index, scores_prompts))
            except Exception as error:
                error.add_note(f"This is prompt {number}.")
                raise
        return generations

    def arun(
        self, generations: Iterable[Generation], at_once: int = QUEUED_AT_ONCE
    ) -> AsyncGenerator[list[int], None]:
        """Runs prepared replies, `at_once` at a time, and yields the indexes of those that have news.

        They go on however slowly it is read. An error in one, or closing the iterator, ends them all.
        """
        return self._background.run(generations, at_once)

    @cached_property
    def recommended_sampling(self) -> Mapping[str, Any]:
        """The options that the model's files recommend. The server and `run` apply them; no method does."""
        return recommended_sampling(self.files) if self.files else {}

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names that the option `lora` takes."""
        return self._prompter.adapters

    @property
    def longest(self) -> int:
        """The most tokens of one sequence: the context, or the trained context if that is shorter."""
        return self.engine.longest

    @property
    def load(self) -> Load:
        """The sequences that run and wait, and the pages of the KV cache that they hold."""
        return self.engine.load

    def tune(self, *, seconds: float = 60.0, progress: bool = True) -> Report:
        """Searches for the fastest kernels for this model's shapes on its device, and stores them."""
        self._check_open()
        return self.engine.tune(seconds=seconds, progress=progress)

    def _continuation(self, prompt: object, options: Checked) -> Generation:
        if _is_chat(prompt):
            raise FormatError("this prompt is a list of messages, which chat and complete take")
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str | list | tuple):
            error = FormatError if isinstance(prompt[0], str) else ShapeError
            raise error("generate and stream take one prompt; give several to complete")
        options.refuse_chat_options()
        if options.stops and not isinstance(prompt, str):
            raise FormatError("stop strings need a prompt that is text, not ids")
        return self.prompter.generation(self.prompter.plain(prompt, options), options)

    def _turn(self, messages: Messages, options: Checked) -> Generation:
        prompt = self.prompter.chat(messages, options).showing_reasoning(self.prompter.needed_tokenizer())
        return self.prompter.generation(prompt, options)

    def _pieces(self, generation: Generation) -> Iterator[str]:
        for update in generation.updates(self.engine):
            yield from _texts(update)

    async def _apieces(
        self, prepare: Callable[[], Generation], shown: Callable[[Update], Iterable[Any]]
    ) -> AsyncGenerator[Any, None]:
        generation = await asyncio.to_thread(prepare)
        async with aclosing(self.arun([generation])) as steps:
            async for _ in steps:
                for piece in (piece for update in generation.unread() for piece in shown(update)):
                    yield piece

    def _ids(self, update: Update) -> list[int]:
        return [token.id for token in update.tokens if token.id not in self.ends]


def _texts(update: Update) -> Iterator[str]:
    if update.text:
        yield update.text
    for call in update.calls:
        yield f"<tool_call>{json.dumps(call._asdict(), ensure_ascii=False)}</tool_call>\n"


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
