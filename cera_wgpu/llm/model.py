"""A loaded model: text in, text out."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError, ShapeError
from cera_wgpu.llm.generation import sequence
from cera_wgpu.llm.generation.engine import Engine
from cera_wgpu.llm.loading.files import ModelFiles
from cera_wgpu.llm.options import Checked, Options, checked_options
from cera_wgpu.llm.perplexity import perplexity
from cera_wgpu.llm.prompts import Prompter
from cera_wgpu.llm.reply import Generation, Reply
from cera_wgpu.llm.saving import save_model
from cera_wgpu.llm.text.chat.prompt import chat_parts
from cera_wgpu.llm.text.tokenizers.tokenizer import Tokenizer, checked_text
from cera_wgpu.runtime.device import Device
from cera_wgpu.tuning.report import Report

Ids: TypeAlias = list[int] | tuple[int, ...] | range | NDArray[np.integer[Any]]
Messages: TypeAlias = Sequence[Mapping[str, Any]]


class Model:
    """What `load` returns. Threads can share one, and their replies are computed together."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer | None,
        ends: frozenset[int],
        files: ModelFiles | None = None,
    ) -> None:
        self.engine, self.tokenizer, self.ends, self.files = engine, tokenizer, ends, files
        self.prompter = Prompter(engine, tokenizer, ends)

    @property
    def context(self) -> int:
        """The tokens that the KV cache has room for, which all sequences share."""
        return self.engine.context

    @property
    def device(self) -> Device:
        return self.engine.device

    def __repr__(self) -> str:
        return f"Model(vocabulary={self.engine.vocabulary}, context={self.context})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise FormatError("a Model cannot be pickled or copied; call load in each process")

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
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Returns the ids that a chat sends to the model."""
        tokenizer = self.prompter.needed_tokenizer()
        parts = chat_parts(tokenizer, messages, tools, variables, continue_final_message)
        return tokenizer.with_bos(tokenizer.encode_parts(parts))

    def logits(self, ids: Ids) -> NDArray[np.float32]:
        """Returns the next token's logits after each of the ids, as a (len(ids), vocabulary) array."""
        prompt = self.prompter.checked_ids(ids)
        logits = np.empty((min(len(prompt), self.engine.longest), self.engine.vocabulary), np.float32)
        self.engine.run([sequence.Sequence(prompt, 0, logits=logits)] if prompt else [])
        return logits

    def perplexity(self, text: str) -> float:
        """Returns e to the mean negative log-probability of the text's tokens, but for the first.

        A text that is longer than the context is scored in windows that overlap by half.
        """
        tokenizer = self.prompter.needed_tokenizer()
        ids = tokenizer.prompt(checked_text(text))
        return perplexity(self.engine, ids, bos=ids[:1] == [tokenizer.bos] and tokenizer.add_bos)

    def embed(self, texts: Iterable[str | Ids], *, truncate: bool = False) -> NDArray[np.float32]:
        """Returns a vector for each text, as an (n, width) array, pooled and normalized as the files say.

        It needs an embedding model. A text that is longer than the context raises, unless `truncate` is set.
        """
        raise FormatError("this model generates text and gives no embeddings; load a BERT model for those")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model as a GGUF file that llama.cpp also runs. An older file stays until that is whole.

        The weights are read again from the files that the model was loaded from.
        """
        if self.files is None:
            raise FormatError("only a model that `load` returned can be saved")
        save_model(self.files, path)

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
        `presence_penalty=0`, `frequency_penalty=0`, `logit_bias=None`, `stop=None`, `schema=None` and
        `regex=None`.
        """
        checked = checked_options(max_tokens, temperature, **options)
        if _is_chat(prompt):
            raise FormatError("this prompt is a list of messages, which chat and complete take")
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str | list | tuple):
            error = FormatError if isinstance(prompt[0], str) else ShapeError
            raise error("generate and stream take one prompt; give several to complete")
        checked.refuse_chat_options()
        if checked.stops and not isinstance(prompt, str):
            raise FormatError("stop strings need a prompt that is text, not ids")
        generation = self.prompter.generation(self.prompter.plain(prompt, checked), checked)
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
        checked = checked_options(max_tokens, temperature, **options)
        prompt = self.prompter.chat(messages, checked)
        prompt = prompt.showing_reasoning(self.prompter.needed_tokenizer())
        return self._pieces(self.prompter.generation(prompt, checked))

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
        """
        checked = checked_options(max_tokens, temperature, **options)
        several = isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping)
        given = list(prompts) if several else []
        if not several or any(isinstance(prompt, Mapping | int | np.integer) for prompt in given):
            raise FormatError("complete takes a list of prompts, so put a single prompt in a list")
        if given and not any(map(_is_chat, given)):
            checked.refuse_chat_options()
        generations = [self._generation(prompt, checked, index) for index, prompt in enumerate(given)]
        self.engine.run([generation.sequence for generation in generations])
        return [generation.reply() for generation in generations]

    def tune(self, *, seconds: float = 60.0, progress: bool = True) -> Report:
        """Searches for the fastest kernels for this model's shapes on its device, and stores them."""
        return self.engine.tune(seconds=seconds, progress=progress)

    def _generation(self, given: object, options: Checked, index: int) -> Generation:
        try:
            prompt = (self.prompter.chat if _is_chat(given) else self.prompter.plain)(given, options)
            return self.prompter.generation(prompt, options, index)
        except Exception as error:
            error.add_note(f"This is prompt {index}.")
            raise

    def _pieces(self, generation: Generation) -> Iterator[str]:
        for update in generation.updates(self.engine):
            if update.text:
                yield update.text
            for call in update.calls:
                yield f"<tool_call>{json.dumps(call._asdict(), ensure_ascii=False)}</tool_call>\n"


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
