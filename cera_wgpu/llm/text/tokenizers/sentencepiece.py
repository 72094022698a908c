"""SentencePiece's BPE, which has scores where other BPE has a list of merges.

Scores can be equal, and then the leftmost pair is joined first. No ranked list of merges says that, so the
`tokenizers` library cannot do this work.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from heapq import heapify, heappop, heappush

from cera_wgpu.llm.text.tokenizers.tokenizer import SPACE

LONGEST_CACHED_WORD = 64


def sentencepiece_encoder(ids: Mapping[str, int], scores: Sequence[float]) -> Callable[[str], list[int]]:
    """Returns an encoder for text whose spaces are spelled as in the vocabulary."""
    byte_ids = [ids.get(f"<0x{byte:02X}>") for byte in range(256)]
    # A space starts a word of its own, unless some token joins it to the character before.
    inner = (token for token in ids if SPACE in token[1:])
    joined = {before for token in inner for before in re.findall(f"(?s)(.)(?={SPACE})", token)}
    word_start = re.compile(f"(?<![{re.escape(''.join(joined | {SPACE}))}])(?={SPACE})")

    def word_ids(word: str) -> list[int]:
        found: list[int | None] = []
        for piece in _pieces(word, ids, scores):
            found += [ids[piece]] if piece in ids else [byte_ids[byte] for byte in piece.encode()]
        return [id for id in found if id is not None]

    cached = lru_cache(maxsize=1 << 16)(word_ids)

    def encode(text: str) -> list[int]:
        words = word_start.split(text)
        return [id for word in words for id in (word_ids if word[LONGEST_CACHED_WORD:] else cached)(word)]

    return encode


def _pieces(word: str, ids: Mapping[str, int], scores: Sequence[float]) -> list[str]:
    """Joins the neighbours that make the token with the best score, until no two make one."""
    size = len(word)
    # The piece that starts at i ends at ends[i], which is 0 once it is joined to the piece at before[i].
    ends, before = list(range(1, size + 1)), list(range(-1, size))
    pairs = [(-scores[ids[word[i : i + 2]]], i, i + 2) for i in range(size - 1) if word[i : i + 2] in ids]
    heapify(pairs)
    while pairs:
        _, start, end = heappop(pairs)
        middle = ends[start]
        if not 0 < middle < end or ends[middle] != end:
            continue
        ends[start], ends[middle], before[end] = end, 0, start
        if start and (id := ids.get(word[before[start] : end])) is not None:
            heappush(pairs, (-scores[id], before[start], end))
        if end < size and (id := ids.get(word[start : ends[end]])) is not None:
            heappush(pairs, (-scores[id], start, ends[end]))
    return [word[start:end] for start, end in enumerate(ends) if end]
