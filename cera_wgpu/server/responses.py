"""Replies in OpenAI's shapes. A whole reply is one update that holds all of it."""

import base64
import json
import secrets
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.llm.generation.sequence import Token
from cera_wgpu.llm.reply import Generation, Update
from cera_wgpu.llm.text.tokenizers.tokenizer import Tokenizer

Json = dict[str, Any]

IMPOSSIBLE = -9999.0  # OpenAI's logprob for what JSON cannot write


def _finite(logprob: float | None) -> float:
    return max(logprob or 0.0, IMPOSSIBLE)


def embeddings(model: str, rows: list[NDArray[np.float32]], tokens: int, packed: bool) -> Json:
    vectors = (base64.b64encode(row.astype("<f4").data).decode() if packed else row.tolist() for row in rows)
    data = [{"object": "embedding", "index": i, "embedding": vector} for i, vector in enumerate(vectors)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": data, "model": model, "usage": usage}


class Shape:
    """The parts of a response that both kinds of completion have."""

    prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(
        self, model: str, tokenizer: Tokenizer | None, generations: list[Generation], n: int
    ) -> None:
        self.generations, self._tokenizer, self._n = generations, tokenizer, n
        self.scored = generations[0].sequence.sampling.logprobs is not None
        self._head = {"id": self.prefix + secrets.token_hex(12), "created": int(time.time()), "model": model}

    def choice(self, index: int, update: Update, streamed: bool) -> Json:
        raise NotImplementedError

    def chunk(self, index: int, update: Update) -> Json:
        return {**self._head, "object": self.chunk_kind, "choices": [self.choice(index, update, True)]}

    def usage_chunk(self) -> Json:
        return {**self._head, "object": self.chunk_kind, "choices": [], "usage": self._usage()}

    def whole(self) -> Json:
        choices = [self.choice(i, generation.read(), False) for i, generation in enumerate(self.generations)]
        return {**self._head, "object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def _usage(self) -> Json:
        sequences = [generation.sequence for generation in self.generations]
        prompts = sequences[:: self._n]
        read, written = sum(s.prompt_length for s in prompts), sum(len(s.tokens) for s in sequences)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(s.reused for s in prompts)},
        }

    def _piece(self, id: int) -> bytes:
        return self._tokenizer.piece(id) if self._tokenizer else b"token_id:%d" % id

    def _spelled(self, id: int) -> str:
        return self._piece(id).decode(errors="backslashreplace")


class ChatShape(Shape):
    prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, model: str, tokenizer: Tokenizer | None, generations: list[Generation], n: int
    ) -> None:
        super().__init__(model, tokenizer, generations, n)
        self._calls: dict[int, int] = {}  # for each choice that has begun, the tool calls so far

    def choice(self, index: int, update: Update, streamed: bool) -> Json:
        message: Json = {} if index in self._calls else {"role": "assistant", "content": ""}
        earlier = self._calls.get(index, 0)
        self._calls[index] = earlier + len(update.calls)
        if update.text:
            message["content"] = update.text
        if update.reasoning:
            message["reasoning_content"] = update.reasoning
        if update.calls:
            message["tool_calls"] = [
                {
                    "id": secrets.token_hex(5)[:9],  # Mistral's templates take no other length
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(arguments)},
                    **({"index": earlier + i} if streamed else {}),
                }
                for i, (name, arguments) in enumerate(update.calls)
            ]
            if not (streamed or update.text):
                message["content"] = None
        logprobs = None
        if self.scored:
            ends = self.generations[index].sequence.ends
            logprobs = {"content": [self._scored(token) for token in update.tokens if token.id not in ends]}
        key = "delta" if streamed else "message"
        return {"index": index, key: message, "logprobs": logprobs, "finish_reason": update.finish}

    def _scored(self, token: Token) -> Json:
        def entry(id: int, logprob: float | None) -> Json:
            return {"token": self._spelled(id), "logprob": _finite(logprob), "bytes": [*self._piece(id)]}

        return {
            **entry(token.id, token.logprob),
            "top_logprobs": [entry(*pair) for pair in (token.alternatives or {}).items()],
        }


class TextShape(Shape):
    """Its logprobs hold the end token too, since evaluation harnesses count them from the end."""

    prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(
        self,
        model: str,
        tokenizer: Tokenizer | None,
        generations: list[Generation],
        n: int,
        echoes: list[str] | None,
    ) -> None:
        """`echoes` has the text of each prompt, if the reply is to repeat it."""
        super().__init__(model, tokenizer, generations, n)
        self._echoes = echoes
        self._offsets: dict[int, int] = {}  # for each choice that has begun, where its next token starts

    def choice(self, index: int, update: Update, streamed: bool) -> Json:
        generation, text, tokens = self.generations[index], update.text, update.tokens
        echoed = self._echoes is not None and index not in self._offsets
        echo = self._echoes[index // self._n] if self._echoes and echoed else ""
        self._offsets.setdefault(index, len(echo))
        choice: Json = {"index": index, "text": echo + text, "logprobs": None, "finish_reason": update.finish}
        if self.scored:
            first = generation.prompt[:1] if echoed else []  # nothing before it gives it a logprob
            offsets = self._prompt_offsets(generation.prompt, echo) if echoed else []
            for token in tokens:
                offsets.append(self._offsets[index])
                self._offsets[index] += 0 if self._is_control(token.id) else self._characters(token.id)
            choice["logprobs"] = self._logprobs(
                first, generation.sequence.prompt_tokens * echoed + tokens, offsets
            )
        if self._tokenizer is None:
            choice["token_ids"] = generation.prompt * echoed + [token.id for token in tokens]
        return choice

    def _prompt_offsets(self, ids: list[int], text: str) -> list[int]:
        """A tokenizer can add a BOS token, and spaces, that the text does not have."""
        offsets, at = [], 0
        for id in ids:
            offsets.append(min(at, len(text)))
            if not self._is_control(id) or text.startswith(self._spelled(id), at):
                at += self._characters(id) - (self._piece(id)[:1] == b" " and not text.startswith(" ", at))
        return offsets

    def _logprobs(self, unscored: list[int], tokens: list[Token], offsets: list[int]) -> Json:
        ids = unscored + [token.id for token in tokens]
        tops = ({**(token.alternatives or {}), token.id: token.logprob or 0.0} for token in tokens)
        blank = [None] * len(unscored)
        return {
            "tokens": list(map(self._spelled, ids)),
            "token_logprobs": [*blank, *(_finite(token.logprob) for token in tokens)],
            "top_logprobs": [*blank, *map(self._by_spelling, tops)],
            "text_offset": offsets,
        }

    def _by_spelling(self, top: dict[int, float]) -> dict[str, float]:
        """Of tokens that are spelled alike, the likeliest counts."""
        spelled: dict[str, float] = {}
        for id, logprob in top.items():
            spelled.setdefault(self._spelled(id), _finite(logprob))
        return spelled

    def _characters(self, id: int) -> int:
        """Counts the characters that start in a token."""
        return sum(byte & 0xC0 != 0x80 for byte in self._piece(id)) if self._tokenizer else 0

    def _is_control(self, id: int) -> bool:
        return self._tokenizer is not None and id in self._tokenizer.control
