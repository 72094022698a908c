"""Gemma 3: SigLIP on one square, whose patches are averaged in squares of 4 by 4."""

from collections.abc import Mapping
from math import isqrt
from typing import TYPE_CHECKING

from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.blocks import Linear
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.llm.vision.blocks import EPS, SigLIP, pooled, with_mlps_in_order
from cera_wgpu.llm.vision.conversion import SIGLIP_NAMES, TowerConversion
from cera_wgpu.llm.vision.tower import Layout, Tower
from cera_wgpu.nn.norm import rms_norm
from cera_wgpu.tensor import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

PROJECTION = "mm.input_projection.weight"


class Gemma3(Tower):
    architectures = ("gemma3",)
    mark, token = "<start_of_image>", "<image_soft_token>"
    resampling = "bilinear"
    whole = True

    def __init__(self, settings: Settings, weights: Weights, width: int) -> None:
        super().__init__(settings, weights, width, settings.size("projector.scale_factor", 4))
        self.encoder, self.eps = SigLIP(settings, weights), settings.number(EPS)
        self.norm = weights.floats("mm.soft_emb_norm.weight", self.width)
        self.projection = Linear.load(weights, "mm.input_projection", width, self.width)
        if self.encoder.side % self.merge:
            raise settings.unsupported("projector.scale_factor", "a factor that does not divide a tile")
        self.side, self.most_tokens = self.encoder.side * self.patch, (self.encoder.side // self.merge) ** 2

    @classmethod
    def prepared(cls, settings: Settings, tensors: Mapping[str, Entry]) -> dict[str, Entry]:
        kept = with_mlps_in_order(settings, super().prepared(settings, tensors))
        if (entry := kept.get(PROJECTION)) and len(entry.shape) == 2:
            if entry.format not in entries.FLOATS:
                raise settings.error(f"tensor {PROJECTION!r} must hold floats, got {entry.format}")
            kept[PROJECTION] = entries.transposed(entry)
        return kept

    def layout(self, image: "Picture", low: bool) -> Layout:
        tile = self.tile(self.resized(image, self.side, self.side))
        return ["\n\n", self.mark, tile, "<end_of_image>", "\n\n"]

    def __call__(self, patches: Tensor, *others: Tensor) -> Tensor:
        x = pooled(self.encoder(patches), patches.shape[1], self.merge)
        return self.projection(rms_norm(x, self.norm, eps=self.eps))


def from_transformers(conversion: TowerConversion) -> None:
    conversion.start("gemma3", SIGLIP_NAMES | {r"multi_modal_projector\.mm_": "mm.", "_weight$": ".weight"})
    conversion.add_sizes(width=768, hidden=3072, layers=12, heads=12, patch=16, image=224)
    settings, tokens = conversion.settings, isqrt(conversion.config.size("mm_tokens_per_image", 256))
    settings["projector.scale_factor"] = settings["image_size"] // settings["patch_size"] // tokens
    conversion.edit("mm.soft_emb_norm.weight", entries.plus_one)
