"""OpenAI's `/v1/completions`, which continues texts or ids."""

from cera_wgpu.llm import Token, Update
from cera_wgpu.server.bodies import List, listed
from cera_wgpu.server.clients import Client
from cera_wgpu.server.errors import Json, Refusal
from cera_wgpu.server.protocols.openai import ChoicesBody, ChoicesWriter
from cera_wgpu.server.request import Alternatives, Job, Length, Request, finite, first

MOST_PROMPTS = 256  # times `n`
USUAL_LENGTH = 16


class CompletionBody(ChoicesBody):
    prompt: str | List[int] | List[str] | List[List[int]]
    max_tokens: Length | None = None
    n_predict: Length | None = None  # llama.cpp's name for it
    echo: bool = False
    logprobs: Alternatives | None = None

    def request(self, client: Client) -> Request:
        prompts = listed(self.prompt)
        if len(prompts) * self.n > MOST_PROMPTS:
            raise Refusal(400, f"the number of prompts times n can be {MOST_PROMPTS} at most", "prompt")
        return Request(
            prompts,
            first(self.max_tokens, self.n_predict, USUAL_LENGTH),
            self.options(stop=self.stop or None, schema=self.reply_schema(), logprobs=self.logprobs),
            lambda job: CompletionWriter(job, self),
            n=self.n,
            scores_prompts=self.echo and self.logprobs is not None,
        )


class CompletionWriter(ChoicesWriter):
    """Its logprobs hold the end token too, since evaluation harnesses count them from the end."""

    id_prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, job: Job, body: CompletionBody) -> None:
        super().__init__(job, body)
        self._tokenizer = tokenizer = job.model.tokenizer
        self._scored, self._echoes = body.logprobs is not None, list[str]()
        if body.echo:
            given = listed(body.prompt)
            self._echoes = [
                p if isinstance(p, str) else tokenizer.decode(p) if tokenizer else "" for p in given
            ]
        self._offsets: dict[int, int] = {}  # for each choice that has begun, where its next token starts

    def choice(self, index: int, update: Update, streamed: bool) -> Json:
        generation, text, tokens = self.job.generations[index], update.text, update.tokens
        echoed = bool(self._echoes) and index not in self._offsets
        echo = self._echoes[index // self.job.n] if echoed else ""
        self._offsets.setdefault(index, len(echo))
        choice: Json = {"index": index, "text": echo + text, "logprobs": None, "finish_reason": update.finish}
        if self._scored:
            unscored = generation.prompt[:1] if echoed else []  # nothing before it gives it a logprob
            offsets = self._prompt_offsets(generation.prompt, echo) if echoed else []
            for token in tokens:
                offsets.append(self._offsets[index])
                self._offsets[index] += 0 if self._is_control(token.id) else self._characters(token.id)
            choice["logprobs"] = self._logprobs(
                unscored, generation.sequence.prompt_tokens * echoed + tokens, offsets
            )
        if self._tokenizer is None:
            choice["token_ids"] = generation.prompt * echoed + [token.id for token in tokens]
        return choice

    def _prompt_offsets(self, ids: list[int], text: str) -> list[int]:
        """A tokenizer can add a BOS token, and spaces, that the text does not have."""
        offsets, at = [], 0
        for id in ids:
            offsets.append(min(at, len(text)))
            if not self._is_control(id) or text.startswith(self.job.token_text(id), at):
                at += self._characters(id) - (
                    self.job.token_bytes(id)[:1] == b" " and not text.startswith(" ", at)
                )
        return offsets

    def _logprobs(self, unscored: list[int], tokens: list[Token], offsets: list[int]) -> Json:
        ids = unscored + [token.id for token in tokens]
        tops = ({**(token.alternatives or {}), token.id: token.logprob or 0.0} for token in tokens)
        blank = [None] * len(unscored)
        return {
            "tokens": list(map(self.job.token_text, ids)),
            "token_logprobs": [*blank, *(finite(token.logprob) for token in tokens)],
            "top_logprobs": [*blank, *map(self._by_spelling, tops)],
            "text_offset": offsets,
        }

    def _by_spelling(self, top: dict[int, float]) -> dict[str, float]:
        """Of tokens that are spelled alike, the likeliest counts."""
        spelled: dict[str, float] = {}
        for id, logprob in top.items():
            spelled.setdefault(self.job.token_text(id), finite(logprob))
        return spelled

    def _characters(self, id: int) -> int:
        """Counts the characters that start in a token."""
        return sum(byte & 0xC0 != 0x80 for byte in self.job.token_bytes(id)) if self._tokenizer else 0

    def _is_control(self, id: int) -> bool:
        return self._tokenizer is not None and id in self._tokenizer.control
