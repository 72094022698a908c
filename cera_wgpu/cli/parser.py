"""An argument parser that answers a mistyped command, flag or choice with the near one."""

import argparse
import re
from collections.abc import Sequence
from typing import NoReturn

from cera_wgpu.errors import did_you_mean

_WRONG_CHOICE = re.compile(r"invalid choice: '(.*)' \(choose from (.*)\)")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if wrong := _WRONG_CHOICE.search(message):
            message += did_you_mean(wrong[1], wrong[2].replace("'", "").split(", "))
        super().error(message)

    def refuse(self, unknown: Sequence[str]) -> NoReturn:
        """Exits with an error about the arguments that `parse_known_args` has left over."""
        typed = [argument.partition("=")[0] for argument in unknown if argument.startswith("-")]
        flags = re.findall(r"(?:^ +|, )(--[\w-]+)", self.format_help(), re.MULTILINE)
        advice = did_you_mean(typed[0], flags) if typed else "; put quotes around a text that has spaces"
        self.error(f"unrecognized arguments: {' '.join(unknown)}{advice}")
