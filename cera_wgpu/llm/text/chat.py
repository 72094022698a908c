"""Chat templates. They come from the model's file, so they run in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.text.tokenizer import Tokenizer


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    """With the settings and the names that transformers gives a template."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json  # Jinja's own escapes HTML
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return sandbox.from_string(source)


def rendered(tokenizer: Tokenizer, messages: Sequence[Mapping[str, Any]]) -> str:
    """The conversation as a prompt for the assistant's next turn."""
    if not tokenizer.chat_template:
        raise FormatError("this model has no chat template; use generate or stream")
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise FormatError(f"messages must be a list of one message or more, got {messages!r:.80}")
    for message in messages:
        match message:
            case {"role": str(), "content": str()}:
                pass
            case _:
                raise FormatError(
                    f"a message is a dict with strings as role and content, got {message!r:.80}"
                )
    bos, eos = ("" if id is None else tokenizer.tokens.get(id, "") for id in (tokenizer.bos, tokenizer.eos))
    try:
        return _compiled(tokenizer.chat_template).render(
            messages=[dict(message) for message in messages],
            add_generation_prompt=True,
            bos_token=bos,
            eos_token=eos,
            tools=None,
            documents=None,
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise FormatError(f"the model's chat template failed: {type(error).__name__}: {error}") from None
