"""Numbers of bytes as people write them."""

import operator
import re
from contextlib import suppress
from typing import Any

from cera_wgpu.errors import FormatError

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?)(b?)|b?)\s*", re.IGNORECASE | re.ASCII)


def parsed(size: Any) -> int:
    """Takes a number of bytes, or a text such as "6GiB". "6G" is the same, and "6GB" is 6 * 10**9."""
    count = 0
    if not isinstance(size, str | bool):
        with suppress(TypeError, ValueError, OverflowError):
            count = int(size) if isinstance(size, float) else operator.index(size)
    elif found := _SIZE.fullmatch(str(size)):
        number, prefix, binary, b = found.groups()
        power = " kmgt".index(prefix.lower()) if prefix else 0
        count = int(float(number) * (1000 if b and not binary else 1024) ** power)
    if count < 1:
        raise FormatError(
            f"memory must be a positive number of bytes, or a text such as '6GiB', got {size!r:.80}"
        )
    return count


def spelled(size: float) -> str:
    for unit, power in ("GiB", 30), ("MiB", 20), ("KiB", 10):
        if size >= 1 << power:
            return f"{size / (1 << power):.2f} {unit}"
    return f"{size:.0f} bytes"
