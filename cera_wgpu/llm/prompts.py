"""Turns texts, ids and messages into sequences for the engine. Whatever is wrong with one raises here."""

import threading
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from cera_wgpu.errors import FormatError, LimitError, RowIndexError, ShapeError, did_you_mean
from cera_wgpu.formats import host
from cera_wgpu.llm.generation.engine import Engine
from cera_wgpu.llm.generation.sampling import LogitBias
from cera_wgpu.llm.generation.sequence import Sequence
from cera_wgpu.llm.options import Checked
from cera_wgpu.llm.reply import Generation
from cera_wgpu.llm.sight import Sight
from cera_wgpu.llm.text.chat.messages import ImagePart, checked_messages
from cera_wgpu.llm.text.chat.prompt import chat_parts
from cera_wgpu.llm.text.grammar import Grammar, Grammars
from cera_wgpu.llm.text.tokenizers.tokenizer import Tokenizer, checked_text
from cera_wgpu.llm.text.turn import Turn, chat_turn
from cera_wgpu.model_ops.images import Image, Tile

NEVER = -1e30  # a logit bias
MOST_COUNTED = 1 << 16  # tokens of images in a chat that is only counted, where the context is shorter


class ContextError(LimitError):
    """A prompt is longer than the context."""


class Prompt(NamedTuple):
    ids: list[int]
    turn: Turn
    grammar: Grammar | None  # at its start
    fresh: bool  # the reply is a text of its own, and does not continue a sentence
    images: tuple[Image, ...] = ()

    def showing_reasoning(self, tokenizer: Tokenizer) -> "Prompt":
        """Returns a prompt whose reply has its reasoning in `text`, where all of it is plain text."""
        if self.grammar or self.turn.form or tokenizer.control_ids.keys() & self.turn.markers():
            return self
        return self._replace(turn=replace(self.turn, shows_reasoning=True))


def id_array(ids: Any, vocabulary: int) -> NDArray[Any]:
    if isinstance(ids, str | bytes):
        raise FormatError(f"expected token ids, got {type(ids).__name__}; tokenize turns a str into ids")
    array = host.numbers(ids)
    if array.ndim != 1:
        raise ShapeError(f"token ids have one axis, got shape {array.shape}")
    if array.size and array.dtype.kind not in "iu":
        raise FormatError(f"token ids are integers, got {array.dtype}")
    if array.size and not 0 <= array.min() <= array.max() < vocabulary:
        outside = array[(array < 0) | (array >= vocabulary)]
        raise RowIndexError(f"token id {outside[0]} is outside the vocabulary of {vocabulary}")
    return array


class Prompter:
    """Any thread may use it. `blind` says why a model with a vision tower cannot use that."""

    def __init__(
        self, engine: Engine, tokenizer: Tokenizer | None, ends: frozenset[int], blind: str = ""
    ) -> None:
        self.tokenizer, self._engine, self._ends = tokenizer, engine, ends
        suppressed = tokenizer.suppressed if tokenizer else ()
        self._bias = LogitBias({id: NEVER for id in suppressed if 0 <= id < engine.vocabulary})
        tower, self._blind = engine.runner.tower, blind
        self.sight = Sight(tower, tokenizer, engine.vocabulary) if tower and tokenizer else None
        self.adapters = tuple(filter(None, engine.runner.network.adapters.names))
        self._grammars: Grammars | None = None
        self._lock = threading.Lock()

    def needed_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise FormatError(
                "this model has no tokenizer (a GGUF vocabulary or tokenizer.json), so it takes only ids"
            )
        return self.tokenizer

    def adapter(self, name: object) -> int:
        """Returns the number of the adapter that the option `lora` names, or -1."""
        if name is None:
            return -1
        if not isinstance(name, str):
            raise FormatError(
                f"lora is an adapter's name or None, and only complete takes a list; got {name!r:.80}"
            )
        if name not in self.adapters:
            known = (
                f"it has {', '.join(self.adapters)}"
                if self.adapters
                else "load(lora={name: PATH}) names some"
            )
            raise FormatError(
                f"this model has no adapter {name!r:.80}{did_you_mean(name, self.adapters)}; {known}"
            )
        return self.adapters.index(name)

    def checked_ids(self, ids: Any) -> list[int]:
        checked: list[int] = id_array(ids, self._engine.vocabulary).tolist()
        return checked

    def plain(self, prompt: object, options: Checked) -> Prompt:
        """Takes a text, or ids."""
        if isinstance(prompt, str):
            self._refuse_endless(len(prompt))
            return self._prompt(
                self.needed_tokenizer().prompt(checked_text(prompt)), Turn(), options, not prompt
            )
        return self._prompt(self.checked_ids(prompt), Turn(), options, False)

    def chat(self, messages: object, options: Checked, parallel: bool = True) -> Prompt:
        """Without `parallel`, the reply has one tool call at most."""
        given = self._images_of(messages)
        parts, turn = chat_turn(
            self.needed_tokenizer(),
            messages,
            options.tools,
            options.tool_choice,
            options.variables,
            options.continue_final_message,
            options.schema,
            self.sight.mark if self.sight else "",
        )
        self._refuse_endless(sum(len(part) for part in parts if isinstance(part, str)))
        ids, images = self._encoded(parts, given, options.cache_salt, self._engine.longest)
        prompt = self._prompt(ids, replace(turn, parallel=parallel), options, not turn.written)
        return prompt._replace(images=images)

    def chat_ids(self, messages: object, tools: object, variables: object, continues: object) -> list[int]:
        """Returns a chat's ids, even if they are too many for the model."""
        given, mark = self._images_of(messages), self.sight.mark if self.sight else ""
        parts = chat_parts(self.needed_tokenizer(), messages, tools, variables, continues, image_mark=mark)
        return self._encoded(parts, given, None, max(self._engine.longest, MOST_COUNTED))[0]

    def _images_of(self, messages: object) -> list[ImagePart]:
        self.needed_tokenizer()
        checked_messages(messages, images := list[ImagePart]())
        if images and not self.sight:
            why = self._blind or "it has no vision tower. A GGUF's is in an mmproj file beside it"
            raise FormatError(f"a message has an image, which this model cannot see: {why}")
        return images

    def _encoded(
        self, parts: list[str | int], given: list[ImagePart], salt: Hashable, most: int
    ) -> tuple[list[int], tuple[Image, ...]]:
        """Stops decoding images once they have more than `most` tokens, since their tiles take memory."""
        if not (given and self.sight):
            tokenizer = self.needed_tokenizer()
            return tokenizer.with_bos(tokenizer.encode_parts(parts)), ()
        layouts, count = [], 0
        for layout in self.sight.layouts(given, salt):
            layouts.append(layout)
            if (count := count + sum(item.tokens for item in layout if isinstance(item, Tile))) > most:
                raise ContextError(
                    f"a prompt whose images take {count} tokens or more is longer than {self._engine.limit}"
                )
        return self.sight.encoded(parts, layouts, salt)

    def generation(
        self, prompt: Prompt, options: Checked, index: int = 0, scores: bool = False
    ) -> Generation:
        """Returns a reply that is ready to submit. `index` is added to the seed."""
        sampling = options.sampling
        if sampling.seed is not None:
            sampling = replace(sampling, seed=int(sampling.seed) + index)
        if self._bias:
            given = sampling.logit_bias
            sampling = replace(sampling, logit_bias=given.overridden(self._bias) if given else self._bias)
        sequence = Sequence(
            prompt.ids,
            self._engine.context if options.max_tokens is None else options.max_tokens,
            sampling,
            ends=self._ends,
            constraint=prompt.grammar,  # which Generation replaces with a copy
            scores=scores,
            cache_key=options.cache_salt,
            images=prompt.images,
            adapter=self.adapter(options.lora),
        )
        self._engine.check(sequence)
        tokenizer = self.needed_tokenizer() if options.stops else self.tokenizer
        # A grammar's text is exactly what its tokens spell.
        strip = bool(tokenizer and tokenizer.space_prefix and prompt.fresh and not prompt.grammar)
        return Generation(sequence, tokenizer, prompt.turn, options.stops, strip)

    def _refuse_endless(self, characters: int) -> None:
        """Tokenizing a huge text takes long, and its length can show that it will not fit."""
        if characters > self._engine.longest * self.needed_tokenizer().longest_token:
            raise ContextError(
                f"a prompt of {characters} characters is longer than {self._engine.limit} tokens"
            )

    def _prompt(self, ids: list[int], turn: Turn, options: Checked, fresh: bool) -> Prompt:
        if len(ids) > self._engine.longest:
            raise ContextError(f"a prompt of {len(ids)} tokens is longer than {self._engine.limit}")
        if options.schema is None and options.regex is None and not (turn.required or turn.strict):
            return Prompt(ids, turn, None, fresh)
        tokenizer = self.needed_tokenizer()
        source = turn.grammar(tokenizer, options.schema, options.regex)
        assert source is not None
        with self._lock:
            self._grammars = self._grammars or Grammars(tokenizer, self._engine.vocabulary, self._ends)
        what = "regex" if options.regex is not None else "schema"
        if turn.required or (options.schema is None and options.regex is None):
            what = "a tool's parameters"
        written = "" if turn.thinking else turn.written
        return Prompt(ids, turn, self._grammars.compile(source, what, written, options.cache_salt), fresh)
