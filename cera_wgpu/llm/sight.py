"""Puts a chat's images among the ids of its prompt."""

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.text.chat.messages import ImagePart
from cera_wgpu.llm.text.tokenizers.tokenizer import Tokenizer
from cera_wgpu.llm.vision.decoding import file_bytes, picture, url_bytes
from cera_wgpu.llm.vision.tower import Layout, Tower
from cera_wgpu.model_ops.images import Image, Tile

KEPT_IMAGES = 16  # whose tiles are kept, since a chat sends its images again with each turn


class Sight:
    """Any thread may use it."""

    def __init__(self, tower: Tower, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tower, self._tokenizer = tower, tokenizer
        self.mark = tower.mark.join(tower.around)  # as a chat template writes an image
        shown = tokenizer.control_ids.get(tower.token, 0)
        self._shown = shown if shown < vocabulary else 0
        self._kept = lru_cache(KEPT_IMAGES)(lambda data, low, salt: tower.layout(picture(data), low))

    def layouts(self, parts: Iterable[ImagePart], salt: Hashable) -> Iterator[Layout]:
        """Decodes and cuts the images one by one. What is kept serves only calls with the same salt."""
        for given, is_url, low in parts:
            if isinstance(given, str) and is_url:
                given = url_bytes(given)
            elif isinstance(given, str) or hasattr(given, "__fspath__"):
                given = file_bytes(given)
            if isinstance(given, bytes | bytearray | memoryview):
                yield self._kept(bytes(given), low, salt)
            else:
                yield self._tower.layout(picture(given), low)

    def encoded(
        self, parts: Sequence[str | int], layouts: Sequence[Layout], salt: Hashable
    ) -> tuple[list[int], tuple[Image, ...]]:
        """Returns the ids of a prompt in which each mark is replaced by a layout, and where its tiles lie."""
        tokenizer, controls = self._tokenizer, self._tokenizer.control_ids
        if (mark := controls.get(self._tower.mark)) is None:
            raise FormatError(f"this model's vocabulary has no special token {self._tower.mark} for images")
        if parts.count(mark) != len(layouts):
            raise FormatError(
                f"the messages have {len(layouts)} images, and the chat template writes {parts.count(mark)}"
            )
        # A tile goes through the tokenizer as one mark. `tiles` says what each mark stands for.
        pieces: list[str | int] = []
        tiles: list[Tile | None] = []
        waiting = iter(layouts)
        for part in parts:
            if part != mark:
                pieces.append(part)
                continue
            for item in next(waiting):
                pieces.append(mark if isinstance(item, Tile) else controls.get(item, item))
                tiles += [item if isinstance(item, Tile) else None] * (pieces[-1] == mark)

        ids, images, shift, marks = list[int](), list[Image](), 0, iter(tiles)
        for id in tokenizer.with_bos(tokenizer.encode_parts(_joined(pieces))):
            if id != mark or (tile := next(marks)) is None:
                ids.append(id)
                continue
            shift += (max(tile.rows, tile.columns) - tile.tokens) * self._tower.spatial
            images.append(Image(len(ids), len(ids) + tile.tokens, tile, _key(tile, salt), shift))
            ids += [self._shown] * tile.tokens
        return ids, tuple(images)


def _joined(pieces: Iterable[str | int]) -> list[str | int]:
    """Joins neighbouring texts, since a token can span them."""
    joined: list[str | int] = []
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        items = list(run)
        joined += ["".join(map(str, items))] if is_text else items
    return joined


def _key(tile: Tile, salt: Hashable) -> int:
    digest = hashlib.sha256(ascii((salt, tile.pixels.shape)).encode())
    digest.update(tile.pixels.data)
    return -1 - int.from_bytes(digest.digest())
