"""LFM2-VL: SigLIP 2 on the image at about its own size, or on square tiles and a small copy of it."""

from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.llm.vision.blocks import MLP, SigLIP, layer_norm, merged, resampled
from cera_wgpu.llm.vision.conversion import SIGLIP_NAMES, TowerConversion
from cera_wgpu.llm.vision.tower import Layout, Tower
from cera_wgpu.tensor import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MOST_TILES = 100  # the vocabulary names ten rows and ten columns


class LFM2(Tower):
    architectures = ("lfm2", "lfm2moe")
    mark = token = "<image>"
    resampling = "bilinear"

    def __init__(self, settings: Settings, weights: Weights, width: int) -> None:
        super().__init__(settings, weights, width, settings.size("projector.scale_factor", 2))
        self.encoder, size = SigLIP(settings, weights), self.width * self.merge**2
        self.norm = (
            layer_norm(weights, "mm.input_norm", size, 1e-5) if "mm.input_norm.bias" in weights else None
        )
        self.projection = MLP(weights, "mm.1", "mm.2", size, width)

        area, self.side = self.step**2, settings.size("preproc_tile_size", 512)
        if self.side % self.step:
            raise settings.unsupported("preproc_tile_size", "a tile that is no whole number of tokens")
        self.fewest = settings.size("image_min_pixels", 64 * area) // area
        self.most = max(settings.size("image_max_pixels", 256 * area) // area, 1)
        self.most_tokens = max(self.most, self.side**2 // area, 2 * self.fewest)
        self.tolerance = settings.number("preproc_max_pixels_tolerance", 2.0)
        self.thumbnail = settings.flag("preproc_use_thumbnail", True)
        least, most = (
            settings.size("preproc_min_tiles", 2),
            min(settings.size("preproc_max_tiles", 10), MOST_TILES),
        )
        grids = ((across, down) for across in range(1, most + 1) for down in range(1, most // across + 1))
        self.grids = sorted((grid for grid in grids if prod(grid) >= least and most > 1), key=prod)

    def layout(self, image: "Picture", low: bool) -> Layout:
        tokens = prod(max(round(side / self.step), 1 / self.merge) for side in image.size)
        small, layout = self.fitted(image, self.fewest, self.most), Layout()
        if low or not self.grids or tokens <= self.most * self.tolerance:
            return ["<|image_start|>", small, "<|image_end|>"]
        across, down = self._grid(image)
        rows = self.cut(self.resized(image, across * self.side, down * self.side), self.side)
        if across * down == 1:
            return ["<|image_start|>", rows[0][0], "<|image_end|>"]
        for row, tiles in enumerate(rows, 1):
            for column, tile in enumerate(tiles, 1):
                layout += [f"<|img_row_{row}_col_{column}|>", tile]
        if self.thumbnail:
            layout += ["<|img_thumbnail|>", small]
        return ["<|image_start|>", *layout, "<|image_end|>"]

    def _grid(self, image: "Picture") -> tuple[int, int]:
        """Of the grids nearest to the image's shape, returns the largest that it fills by more than half."""
        errors = [abs(image.width / image.height - across / down) for across, down in self.grids]
        nearest = [grid for grid, error in zip(self.grids, errors) if error == min(errors)]
        filled = [grid for grid in nearest if 2 * prod(image.size) > prod(grid) * self.side**2]
        return filled[-1] if filled else nearest[0]

    def tables(self, rows: int, columns: int) -> list[NDArray[Any]]:
        """The weights of a bilinear resize with antialiasing, for each axis."""
        side, tables = self.encoder.side, []
        for count in rows, columns:
            centres = (np.arange(count)[:, None] + 0.5) * side / count - 0.5
            weights = np.maximum(1 - abs(np.arange(side) - centres) / max(side / count, 1), 0)
            tables.append((weights / weights.sum(axis=1, keepdims=True)).astype(np.float32))
        return tables

    def __call__(self, patches: Tensor, *others: Tensor) -> Tensor:
        x = self.encoder(patches, resampled(self.encoder.positions, *others))
        x = merged(x, patches.shape[1], self.merge)
        return self.projection(self.norm(x) if self.norm else x)


def from_transformers(conversion: TowerConversion) -> None:
    names = {r"multi_modal_projector\.linear_": "mm.", r"multi_modal_projector\.layer_norm": "mm.input_norm"}
    conversion.start("lfm2", SIGLIP_NAMES | names)
    conversion.add_sizes(width=768, hidden=3072, layers=12, heads=12, patch=16, image=256)
    conversion.as_convolution()
    config, processor = conversion.config, conversion.processor
    config.expect("projector_hidden_act", "gelu", "this activation in a vision tower")
    merge, splits = config.size("downsample_factor", 2), processor.flag("do_image_splitting", True)
    area = (conversion.settings["patch_size"] * merge) ** 2
    conversion.settings |= {
        "projector.scale_factor": merge,
        "image_min_pixels": processor.size("min_image_tokens", 64) * area,
        "image_max_pixels": processor.size("max_image_tokens", 256) * area,
        "preproc_min_tiles": processor.size("min_tiles", 2) if splits else 1,
        "preproc_max_tiles": processor.size("max_tiles", 10) if splits else 1,
        "preproc_tile_size": processor.size("tile_size", 512),
        "preproc_max_pixels_tolerance": processor.number("max_pixels_tolerance", 2.0),
        "preproc_use_thumbnail": processor.flag("use_thumbnail", True),
    }
