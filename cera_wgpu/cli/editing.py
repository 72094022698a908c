"""Typing a chat's messages in a terminal."""

import sys

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from cera_wgpu.cli.showing import say


class Editor:
    """Has line editing and history. A paste of several lines is one message, and waits for Enter."""

    def __init__(self) -> None:
        keys = KeyBindings()
        keys.add("enter")(lambda event: event.current_buffer.validate_and_handle())
        keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
        keys.add("c-c")(_clear)
        self._session = PromptSession[str](
            "> ",
            multiline=True,
            prompt_continuation="  ",
            key_bindings=keys,
            enable_suspend=True,
            output=create_output(sys.stderr),  # so that stdout has only the replies
        )

    def message(self) -> str:
        """Raises EOFError at Ctrl-D."""
        while True:
            try:
                return self._session.prompt()
            except KeyboardInterrupt:
                say("Ctrl-D or /exit leaves.")


def _clear(event: KeyPressEvent) -> None:
    if event.current_buffer.text:
        event.current_buffer.reset(append_to_history=True)
    else:
        event.app.exit(exception=KeyboardInterrupt)
