"""A conversation in the terminal."""

import io
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from cera_wgpu.cli.showing import say, show
from cera_wgpu.errors import FormatError, LimitError, ShapeError, did_you_mean
from cera_wgpu.io.text import HOLDS_NULS
from cera_wgpu.llm.extras import extra
from cera_wgpu.llm.model import Model
from cera_wgpu.llm.options import Checked
from cera_wgpu.llm.prompts import ContextError, Prompt
from cera_wgpu.llm.reply import Update

HELP = """/clear  forgets the conversation
/exit   leaves, as Ctrl-D does
/help   shows this
Ctrl-C stops a reply, or clears the line. Alt-Enter adds a line, and a paste is one message.
To send a message that starts like a command, double its slash."""
_COMMAND = re.compile(r"/[\w?-]*(?=\s|$)")

Message = dict[str, Any]


def user_message(text: str, images: Sequence[bytes]) -> Message:
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}


class Chat:
    def __init__(
        self,
        model: Model,
        options: Checked,
        system: list[Message],
        documents: list[str],
        images: Sequence[bytes] = (),
    ) -> None:
        """The images and the documents go before the first message."""
        self._model, self._options, self._system, self._documents = model, options, system, documents
        self._images = images
        self._turns: list[list[Message]] = []
        self._interactive = sys.stdin.isatty()

    def run(self) -> int:
        """Returns the exit status, which tells a script that one of its lines was not answered."""
        read: Callable[[], str] = input
        if self._interactive:
            extra("prompt_toolkit")
            from cera_wgpu.cli.editing import Editor

            read = Editor().message
            say("Ctrl-C stops a reply, /exit leaves, and /help tells more.")
        elif isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
        failed = False
        while (line := self._line(read)) is not None and line.strip() != "/exit":
            try:
                self._take(line)
            except (FormatError, LimitError, ShapeError) as error:
                # A message that cannot be sent must not cost the user the conversation.
                say(f"{error}; send a shorter message" if isinstance(error, ContextError) else str(error))
                failed = True
        return int(failed and not self._interactive)

    def _line(self, read: Callable[[], str]) -> str | None:
        try:
            line = read()
        except EOFError:
            return None
        except UnicodeDecodeError as error:
            raise FormatError(
                f"standard input is not {error.encoding.upper()} text ({error.reason})"
            ) from None
        if "\0" in line and not self._interactive:
            raise FormatError(f"standard input {HOLDS_NULS}")
        return line

    def _take(self, line: str) -> None:
        if line.strip() == "/clear":
            self._turns.clear()
        elif line.strip() == "/help":
            say(HELP)
        elif _COMMAND.match(typed := line.strip()) and "\n" not in typed:
            near = did_you_mean(typed, ["/clear", "/exit", "/help"])
            raise FormatError(f"{typed!r:.40} is no command{near}, and was not sent; /help lists them")
        elif line.strip():
            is_doubled = line.startswith("/") and _COMMAND.match(line, 1) and "\n" not in typed
            self._answer(line[1:] if is_doubled else line)

    def _answer(self, text: str) -> None:
        documents, images = ([], ()) if self._turns else (self._documents, self._images)
        question, updates = user_message("\n\n".join([*documents, text]), images), list[Update]()
        try:
            show(self._model, self._fitted(question), self._options, updates)
        except KeyboardInterrupt:
            if not self._interactive:
                raise
        answer = {
            "role": "assistant",
            "content": "".join(update.text for update in updates),
            "tool_calls": [call for update in updates for call in update.calls],
        }
        self._turns.append([question, answer])

    def _fitted(self, question: Message) -> Prompt:
        """Returns the prompt, without as many of the oldest turns as it takes to leave room for a reply."""
        context, longest = self._model.engine.longest, self._options.max_tokens
        room = context // 4 if longest is None else min(longest, context // 4)
        for dropped in range(len(self._turns) + 1):
            kept = [message for turn in self._turns[dropped:] for message in turn]
            try:
                prompt = self._model.prompter.chat([*self._system, *kept, question], self._options)
            except ContextError:
                if not kept:
                    raise
            else:
                if len(prompt.ids) + room <= context or not kept:
                    break
        if dropped:
            del self._turns[:dropped]
            turns = "turn is" if dropped == 1 else f"{dropped} turns are"
            say(f"The context is full, so the oldest {turns} dropped.")
        return prompt
