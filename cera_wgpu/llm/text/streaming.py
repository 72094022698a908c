"""Token ids to pieces of text that can be shown at once."""

import codecs
from collections.abc import Iterable, Iterator, Sequence

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.text.tokenizer import Tokenizer


def stop_strings(stop: str | Iterable[str] | None) -> tuple[str, ...]:
    if stop is None:
        return ()
    stops = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(text, str) and text for text in stops):
        raise FormatError(f"stop must be a string or a list of strings, none empty, got {stop!r:.80}")
    return stops


def characters(tokenizer: Tokenizer, ids: Iterable[int], stops: Sequence[str], strip: bool) -> Iterator[str]:
    """Each token's whole characters. Control tokens give none, but end the text if they are stop strings.

    `strip` drops the space that SentencePiece puts before a text.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for id in ids:
        if id not in tokenizer.control:
            piece = tokenizer.piece(id)
            yield decoder.decode(piece.removeprefix(b" ") if strip else piece)
            strip = False
        elif tokenizer.tokens[id] in stops:
            break
    # What the decoder still holds is the start of a character that was cut off, so it is not shown.


def until(stops: Sequence[str], pieces: Iterable[str]) -> Iterator[str]:
    """The text before the first stop string. An ending that could grow into one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [at for stop in stops if (at := held.find(stop)) >= 0]:
            held = held[: min(found)]
            break
        ready = next((i for i in range(len(held)) if any(s.startswith(held[i:]) for s in stops)), len(held))
        if ready:
            yield held[:ready]
            held = held[ready:]
    if held:
        yield held
