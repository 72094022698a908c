"""From the texts of `embed`, and the pairs of `rerank`, to a model's ids."""

import re
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError, ShapeError, did_you_mean
from cera_wgpu.llm.checkpoint.pooling import RERANK_TEMPLATE, Pooling
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.prompts import ContextError, id_array
from cera_wgpu.llm.text.tokenizers.encoders import EncoderTokenizer
from cera_wgpu.llm.text.tokenizers.tokenizer import Tokenizer, checked_text

QUERY, DOCUMENT = "{query}", "{document}"


class Input(NamedTuple):
    """One text, or one pair of a query and a document."""

    ids: NDArray[Any]
    skipped: int = 0  # the first tokens, which pooling leaves out
    second: int = 0  # the last tokens, which have BERT's second token type


class Inputs:
    """`before` and `after` are the ids around every text. `context` is the most ids of an input."""

    def __init__(
        self,
        tokenizer: Tokenizer | EncoderTokenizer | None,
        pooling: Pooling,
        metadata: Settings,
        vocabulary: int,
        context: int,
    ) -> None:
        self.tokenizer, self._pooling = tokenizer, pooling
        self._vocabulary, self._context = vocabulary, context
        self.before, self.after = list[int](), list[int]()
        if isinstance(tokenizer, EncoderTokenizer):
            self.before, self.after = [tokenizer.first], [tokenizer.last]
        elif tokenizer:
            self.before, self.after = tokenizer.with_bos([]), list(tokenizer.appended)
            if pooling.ranks:
                self._template = _template_parts(metadata, tokenizer)

    def needed_tokenizer(self) -> Tokenizer | EncoderTokenizer:
        if self.tokenizer is None:
            raise FormatError("this model has no tokenizer, so it takes only ids")
        return self.tokenizer

    def texts(self, texts: Iterable[Any], truncate: bool, prompt_name: str | None) -> list[Input]:
        """Ids that are given stay as they are."""
        prompt, skipped = self._prompt(prompt_name), 0
        if prompt and not self._pooling.pools_prompt:
            skipped = len(self.before) + len(self.needed_tokenizer().encode(prompt))
        inputs = []
        for number, text in enumerate(_listed("embed", "text", texts)):
            if isinstance(text, str):
                own = self.needed_tokenizer().encode(prompt + checked_text(text))
                ids = id_array([*self.before, *own, *self.after], self._vocabulary)
            elif isinstance(text, bytes) or not np.iterable(text) or isinstance(next(iter(text), 0), str):
                raise FormatError(f"text {number} must be a str or a list of ids, got {text!r:.80}")
            elif prompt_name is not None:
                raise FormatError(f"prompt_name needs texts, and text {number} is a list of ids")
            else:
                ids = id_array(text, self._vocabulary).astype(np.int64)
            if not ids.size:
                raise ShapeError(f"text {number} is empty")
            if self._exceeds(f"text {number}", len(ids), truncate):
                after = self.after if isinstance(text, str) else []
                ids = np.array([*ids[: self._context - len(after)], *after])
            left_out = min(skipped * isinstance(text, str), len(ids) - 1)
            inputs.append(Input(ids, left_out))
        return inputs

    def pairs(self, query: str, documents: Iterable[str], truncate: bool) -> list[Input]:
        if not isinstance(query, str):
            raise FormatError(f"the query must be a str, got {query!r:.80}")
        query, documents = checked_text(query), list(_listed("rerank", "document", documents))
        for number, document in enumerate(documents):
            if not isinstance(document, str):
                raise FormatError(f"document {number} must be a str, got {document!r:.80}")
        named = ((f"the query with document {i}", checked_text(text)) for i, text in enumerate(documents))
        if isinstance(tokenizer := self.needed_tokenizer(), Tokenizer):
            return [self._filled(tokenizer, query, text, name, truncate) for name, text in named]
        first = tokenizer.encode(self._prompt(None) + query)
        return [
            self._joined(tokenizer, first, tokenizer.encode(text), name, truncate) for name, text in named
        ]

    def _joined(
        self, tokenizer: EncoderTokenizer, query: list[int], document: list[int], name: str, truncate: bool
    ) -> Input:
        """The longer of the two is cut first, as in transformers."""
        between = self.after * (1 + tokenizer.unigram)
        frame = len(self.before + between + self.after)
        if self._exceeds(name, frame + len(query) + len(document), truncate and frame < self._context):
            room = self._context - frame
            kept = max(room - len(document), min(len(query), (room + (len(query) > len(document))) // 2))
            query, document = query[:kept], document[: room - kept]
        ids = id_array(self.before + query + between + document + self.after, self._vocabulary)
        return Input(ids, second=0 if tokenizer.unigram else len(document) + 1)

    def _filled(self, tokenizer: Tokenizer, query: str, document: str, name: str, truncate: bool) -> Input:
        """The document is cut, since the template's end asks for the answer."""

        def encoded(parts: list[str | int]) -> list[int]:
            merged: list[str | int] = []
            for part in (
                {QUERY: query, DOCUMENT: document}.get(p, p) if type(p) is str else p for p in parts
            ):
                if isinstance(part, str) and merged and isinstance(merged[-1], str):
                    merged[-1] += part
                else:
                    merged.append(part)
            return tokenizer.encode_parts(merged)

        if self._exceeds(name, len(ids := encoded(self._template)), truncate):
            place = self._template.index(DOCUMENT)
            start, end = encoded(self._template[:place]), encoded(self._template[place + 1 :])
            if (needed := len(start) + len(end)) >= self._context:
                raise ContextError(
                    f"the query and the model's prompt have {needed} tokens, which leaves a document no "
                    f"room: this model takes {self._context}"
                )
            ids = ids[: self._context - len(end)] + end
        return Input(id_array(ids, self._vocabulary))

    def _prompt(self, name: str | None) -> str:
        prompts = self._pooling.prompts
        if name is None:
            return prompts.get(self._pooling.default_prompt, "")
        if not isinstance(name, str) or name not in prompts:
            known = f"it has {', '.join(prompts)}" if prompts else "its files name none"
            raise FormatError(f"this model has no prompt {name!r:.80}{did_you_mean(name, prompts)}; {known}")
        return prompts[name]

    def _exceeds(self, name: str, count: int, truncate: bool) -> bool:
        if count > self._context and not truncate:
            raise ContextError(
                f"{name} has {count} tokens, and this model takes {self._context}; "
                "split it, or pass truncate=True"
            )
        return count > self._context


def _listed(method: str, kind: str, given: Any) -> Iterable[Any]:
    if isinstance(given, str):
        raise FormatError(f"{method} takes a list of {kind}s, so put a single {kind} in a list")
    # A dict would give its keys, and a set would give no order to the results.
    if isinstance(given, bytes | Mapping | Set) or not np.iterable(given):
        raise FormatError(f"{method} takes a list of {kind}s, got {given!r:.80}")
    return given


def _template_parts(metadata: Settings, tokenizer: Tokenizer) -> list[str | int]:
    """Returns its texts, its places and the ids of its control tokens, which a user's text never gives."""
    template = metadata.text(RERANK_TEMPLATE)
    if QUERY not in template or template.count(DOCUMENT) != 1:
        raise metadata.error(f"{RERANK_TEMPLATE} must have {QUERY}, and {DOCUMENT} once")
    marks = sorted([QUERY, DOCUMENT, *tokenizer.control_ids], key=len, reverse=True)
    pieces = re.split(f"({'|'.join(map(re.escape, marks))})", template)
    return [tokenizer.control_ids.get(piece, piece) for piece in pieces if piece]
