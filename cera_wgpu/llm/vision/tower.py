"""What every vision tower has: a way to cut an image into tiles, and a network that encodes one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from math import ceil, floor, prod, sqrt
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.images import Tile
from cera_wgpu.ops import fusion
from cera_wgpu.tensor import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

RESAMPLING = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}  # as Pillow numbers them
LARGEST_TILE = 1 << 16  # patches
PATCHES = "v.patch_embd.weight"

Layout: TypeAlias = list[str | Tile]
"""What stands for an image in a prompt: its tiles, and the tokens and text around them."""


class Tower(ABC):
    """It is built from the keys under "clip.vision" and the tensors of an mmproj file.

    `width` is the language model's. A token covers `merge` by `merge` patches.
    """

    architectures: ClassVar[tuple[str, ...]]  # of the language models that it can serve
    mark: ClassVar[str]  # the token that a chat template writes for an image
    around: ClassVar[tuple[str, str]] = "", ""  # what the template writes before and after that
    token: ClassVar[str]  # whose id an image's tokens show
    resampling: ClassVar[str]
    spatial: ClassVar[bool] = False  # its tokens have positions by row and column, for M-RoPE
    whole = False  # a tile's tokens all see each other in the language model
    depth = 0  # the language model's first layers that get states of their own
    most_tokens: int  # of a tile

    def __init__(self, settings: Settings, weights: Weights, width: int, merge: int = 1) -> None:
        self.patch, self.merge = settings.size("patch_size"), merge
        self.step = self.patch * merge  # the pixels along a token's side
        self.width = settings.size("embedding_length")
        key = "image_resize_algo"
        name = settings.choice(key, RESAMPLING, "resampling") if settings.get(key) else self.resampling
        self._resample = RESAMPLING[name]
        mean, spread = (np.array(settings.list_of(f"image_{key}", float, int)) for key in ("mean", "std"))
        if not mean.shape == spread.shape == (3,) or not spread.all():
            raise settings.error("image_mean and image_std need three numbers each, and image_std no 0")
        scales = np.array([1 / (255 * spread), -mean / spread])[..., None, None]
        self._scales, self._shifts = (
            weights.constant("v.scales", scales),
            weights.constant("v.shifts", np.arange(4) * 8),
        )

    @classmethod
    def prepared(cls, settings: Settings, tensors: Mapping[str, Entry]) -> dict[str, Entry]:
        """Returns a file's tensors as the tower takes them, without those for sound."""
        kept = {name: entry for name, entry in tensors.items() if not name.startswith(("a.", "mm.a."))}
        for name, entry in kept.items():
            if name.startswith(PATCHES) and entry.shape:  # a convolution whose windows abut is a matmul
                kept[name] = replace(entry, shape=(entry.shape[0], prod(entry.shape[1:])))
        return kept

    @abstractmethod
    def layout(self, image: "Picture", low: bool) -> Layout:
        """Scales and cuts an image as the model's own processor does. `low` asks for the fewest tokens."""

    @abstractmethod
    def __call__(self, patches: Tensor, *others: Tensor) -> Tensor:
        """Takes normalized patches, of shape (rows, columns, 3 * patch²), and `tables`.

        Returns a row for each token, with 1 + `depth` states side by side.
        """

    def inputs(self, tile: Tile) -> list[NDArray[Any]]:
        """Returns what `encode` needs on the device: the pixels' bytes in fours, and the `tables`."""
        words = np.pad(tile.pixels.ravel(), (0, -tile.pixels.size % 4)).view("<i4")
        return [words[:, None], *self.tables(tile.rows * self.merge, tile.columns * self.merge)]

    def encode(self, tile: Tile, words: Tensor, *tables: Tensor) -> Tensor:
        rows, columns, size = tile.rows * self.merge, tile.columns * self.merge, self.patch
        with fusion.fusing():
            values = fusion.computed(((words >> self._shifts.astype("i32")) & 255).astype("f32"))
        values = values.reshape(-1)[: tile.pixels.size].reshape(rows, size, columns, size, 3)
        with fusion.fusing():
            patches = fusion.computed(values.transpose(0, 2, 4, 1, 3) * self._scales[0] + self._scales[1])
        del values  # so that its buffer can serve the layers
        return self(patches.reshape(rows, columns, -1), *tables)

    def tables(self, rows: int, columns: int) -> list[NDArray[Any]]:
        """Returns what the network needs to know of a grid of patches."""
        return []

    def largest_tile(self) -> Tile:
        """Returns a tile that needs as much memory as any."""
        rows = floor(sqrt(self.most_tokens))
        columns = ceil(self.most_tokens / rows)
        return Tile(np.zeros((rows * self.step, columns * self.step, 3), np.uint8), rows, columns)

    def check_size(self, settings: Settings) -> None:
        if not 0 < self.most_tokens * self.merge**2 <= LARGEST_TILE or self.step > 256:
            raise settings.error(
                f"a tile of {self.most_tokens} tokens of {self.step} pixels is not supported"
            )

    def resized(self, image: "Picture", width: int, height: int) -> "Picture":
        return image.resize((width, height), self._resample)

    def tile(self, image: "Picture") -> Tile:
        return Tile(np.asarray(image), image.height // self.step, image.width // self.step)

    def cut(self, image: "Picture", side: int) -> list[list[Tile]]:
        """Returns the rows of square tiles."""
        return [
            [self.tile(image.crop((x, y, x + side, y + side))) for x in range(0, image.width, side)]
            for y in range(0, image.height, side)
        ]

    def fitted(self, image: "Picture", fewest: int, most: int) -> Tile:
        """Scales an image to whole tokens, and as little as brings their number into a range."""
        sides = [side / self.step for side in image.size]
        counts = [max(round(side), 1) for side in sides]
        if prod(counts) > most:
            factor = sqrt(prod(image.size) / (most * self.step**2))
            counts = [max(floor(side / factor / self.step), 1) for side in image.size]
        elif prod(counts) < fewest:
            factor = sqrt(fewest * self.step**2 / prod(image.size))
            counts = [ceil(side * factor / self.step) for side in image.size]
        # A thin strip is squeezed, since its short side cannot shrink below one token.
        width, height = (min(count, max(self.most_tokens // min(counts), 1)) * self.step for count in counts)
        return self.tile(self.resized(image, width, height))
