"""Turns a reply's Markdown into HTML for the page. Any HTML in the reply stays text."""

import asyncio
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from pydantic_core import to_json

from cera_wgpu.errors import LimitError
from cera_wgpu.server.bodies import Body, parsed
from cera_wgpu.server.errors import Refusal
from cera_wgpu.server.exchange import Exchange

LARGEST_BODY = 256 << 10
MOST_STEPS = 1 << 16  # a table of 1 KB can have that many empty cells, and nested brackets take seconds
_LINK = re.compile(r"(https?://|mailto:)", re.IGNORECASE)


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_LINK.match(url))


def _count_step(state: StateBlock | StateInline, *_: Any) -> bool:
    """A rule that matches nothing, and ends the parsing of a text that takes too much work."""
    state.env["steps"] += 1
    if state.env["steps"] + len(state.tokens) > MOST_STEPS:
        raise LimitError("this text has too much markup to format")
    return False


def _cell(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    """Aligns with a class, since the page's policy allows no style attribute."""
    token = tokens[index]
    side = str(token.attrs.get("style", "")).removeprefix("text-align:")
    return f'<{token.tag} class="{side}">' if side else f"<{token.tag}>"


# An image becomes a link, since fetching it could tell another host what the conversation holds. A link by
# reference stays text, since a short text can repeat a long URL thousands of times that way.
_parser = _Markdown("js-default", {"breaks": True}).disable(["image", "reference"])
_parser.block.ruler.before("table", "count_step", _count_step)
_parser.inline.ruler.before("text", "count_step", _count_step)
_parser.add_render_rule("th_open", _cell)
_parser.add_render_rule("td_open", _cell)


def to_html(text: str) -> str:
    return str(_parser.render(text, {"steps": 0}))


class _MarkdownBody(Body):
    text: str


class Formatter:
    """Answers `POST /markdown` on a thread of its own, so that no request for a model waits for it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "cera-wgpu markdown")

    async def respond(self, exchange: Exchange) -> None:
        if len(exchange.body) > LARGEST_BODY:
            raise Refusal(413, f"only texts of up to {LARGEST_BODY} bytes are formatted")

        def formatted() -> bytes:
            return to_json({"html": to_html(parsed(_MarkdownBody, exchange.body, exchange.client).text)})

        await exchange.respond(await asyncio.get_running_loop().run_in_executor(self._thread, formatted))
