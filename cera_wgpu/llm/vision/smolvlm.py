"""SmolVLM and Idefics3: SigLIP on square tiles and on a small copy of the whole image."""

from collections.abc import Mapping
from math import ceil
from typing import TYPE_CHECKING

from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.blocks import Linear
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.llm.vision.blocks import SigLIP, merged, with_mlps_in_order
from cera_wgpu.llm.vision.conversion import SIGLIP_NAMES, TowerConversion
from cera_wgpu.llm.vision.tower import Layout, Tower
from cera_wgpu.tensor import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

EDGE = "<fake_token_around_image>"
LONGEST_SIDE = 4096


class SmolVLM(Tower):
    architectures = ("llama",)
    mark = token = "<image>"
    resampling = "lanczos"

    def __init__(self, settings: Settings, weights: Weights, width: int) -> None:
        super().__init__(settings, weights, width, settings.size("projector.scale_factor", 2))
        self.encoder = SigLIP(settings, weights)
        self.projection = Linear.load(weights, "mm.model.fc", width, self.width * self.merge**2)
        if self.encoder.side % self.merge:
            raise settings.unsupported("projector.scale_factor", "a factor that does not divide a tile")
        self.side, self.most_tokens = self.encoder.side * self.patch, (self.encoder.side // self.merge) ** 2
        self.longest = min(settings.size("preproc_image_size", 4 * self.side), LONGEST_SIDE)
        self.splits = settings.get("preproc_max_tiles") != 1

    @classmethod
    def prepared(cls, settings: Settings, tensors: Mapping[str, Entry]) -> dict[str, Entry]:
        return with_mlps_in_order(settings, super().prepared(settings, tensors))

    def layout(self, image: "Picture", low: bool) -> Layout:
        image, side = self.resized(image, *_scaled(image, self.longest, 2)), self.side
        layout: Layout = []
        if self.splits and not low and self.longest > side:
            image = self.resized(image, *_scaled(image, ceil(self.longest / side) * side, side))
            for row, tiles in enumerate(self.cut(image, side), 1):
                for column, tile in enumerate(tiles, 1):
                    layout += [EDGE, f"<row_{row}_col_{column}>", tile]
                layout.append("\n")
            layout.append("\n")
        return [*layout, EDGE, "<global-img>", self.tile(self.resized(image, side, side)), EDGE]

    def __call__(self, patches: Tensor, *others: Tensor) -> Tensor:
        return self.projection(merged(self.encoder(patches), patches.shape[1], self.merge))


def _scaled(image: "Picture", longer: int, multiple: int) -> tuple[int, int]:
    """Returns a size with this longer side, whose other side is rounded up to a multiple."""
    ratio = image.width / image.height
    shorter = max(ceil(int(longer / ratio if ratio >= 1 else longer * ratio) / multiple), 1) * multiple
    return (longer, shorter) if ratio >= 1 else (shorter, longer)


def from_transformers(conversion: TowerConversion) -> None:
    conversion.start("idefics3", SIGLIP_NAMES | {r"connector\.modality_projection\.proj": "mm.model.fc"})
    conversion.add_sizes(width=1152, hidden=3072, layers=12, heads=16, patch=32, image=224)
    processor, settings = conversion.processor, conversion.settings
    processor.section("max_image_size").expect("longest_edge", settings["image_size"], "this size of tiles")
    settings["projector.scale_factor"] = conversion.config.size("scale_factor", 2)
    settings["preproc_image_size"] = processor.section("size").size(
        "longest_edge", 4 * settings["image_size"]
    )
    if not processor.flag("do_image_splitting", True):
        settings["preproc_max_tiles"] = 1
