"""What OpenAI's two kinds of completion have in common."""

import secrets
import time
from abc import abstractmethod
from typing import Annotated, Literal

from pydantic import Field

from cera_wgpu.llm import Update
from cera_wgpu.server.bodies import Body
from cera_wgpu.server.errors import Json, Refusal, openai_error
from cera_wgpu.server.request import GenerationBody, Job, Stops, Writer, event

MOST_CHOICES = 16
DONE = b"data: [DONE]\n\n"


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class NamedSchema(Body):
    name: str = ""
    description: str | None = None
    strict: bool | None = None
    definition: Json = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: Json | None = Field(default=None, alias="schema")  # where llama.cpp's clients put it


class ChoicesBody(GenerationBody):
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream_options: StreamOptions = StreamOptions()
    stop: Stops = None
    response_format: ResponseFormat = ResponseFormat(type="text")

    def reply_schema(self) -> Json | None:
        form = self.response_format
        if (form.type == "json_schema") != (form.json_schema is not None or form.definition is not None):
            if form.type == "json_object" and form.definition:
                return form.definition
            message = 'response_format has a json_schema if, and only if, its type is "json_schema"'
            raise Refusal(400, message, "response_format")
        if form.json_schema:
            return form.json_schema.definition
        return None if form.type == "text" else form.definition or {"type": "object"}


class ChoicesWriter(Writer):
    """Writes a choice for each reply. A whole reply is one update that holds all of it."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, job: Job, body: ChoicesBody) -> None:
        self.job, self._sends_usage = job, body.stream_options.include_usage
        id = self.id_prefix + secrets.token_hex(12)
        self._head = {"id": id, "created": int(time.time()), "model": job.name}

    @abstractmethod
    def choice(self, index: int, update: Update, streamed: bool) -> Json: ...

    def events(self, index: int, update: Update) -> bytes:
        return event({**self._head, "object": self.chunk_kind, "choices": [self.choice(index, update, True)]})

    def last_events(self) -> bytes:
        usage = {**self._head, "object": self.chunk_kind, "choices": [], "usage": self._usage()}
        return event(usage) * self._sends_usage + DONE

    def error_events(self, error: Refusal) -> bytes:
        return event(openai_error(error)) + DONE

    def whole(self) -> Json:
        choices = [self.choice(i, each.read(), False) for i, each in enumerate(self.job.generations)]
        return {**self._head, "object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def _usage(self) -> Json:
        prompt, cached, reply = self.job.usage()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": reply,
            "total_tokens": prompt + reply,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
