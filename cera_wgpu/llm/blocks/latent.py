"""Multi-head latent attention."""

from dataclasses import replace

from cera_wgpu.kernels.cache import Heads
from cera_wgpu.kernels.latent import LARGEST_RANK, RANK_STEP
from cera_wgpu.llm.blocks.cache import Cache
from cera_wgpu.llm.blocks.linear import Linear
from cera_wgpu.llm.blocks.norms import RMSNorm
from cera_wgpu.llm.checkpoint.config import Config, optional_size
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.batch import Batch
from cera_wgpu.model_ops.latent import LatentLayer, latent_attention
from cera_wgpu.model_ops.rope import Rotation
from cera_wgpu.tensor import Tensor

LATENT_EPS = 1e-6  # of the latents' norms, whatever the model's other norms have


def latent_rank(settings: Settings, key: str) -> int:
    if (rank := settings.size(key)) % RANK_STEP or rank > LARGEST_RANK:
        raise settings.unsupported(
            key, f"a latent of other than a multiple of {RANK_STEP} up to {LARGEST_RANK}"
        )
    return rank


class LatentAttention:
    """Returns attention(rms_norm(x)) + residual, where the heads' keys and values derive from one latent.

    The cache holds only that latent, and one rotated key for all heads. The queries can come through a latent
    too. `scale` multiplies the usual 1 / sqrt(head size).
    """

    def __init__(
        self, config: Config, weights: Weights, layer: int, cache: Cache, rope: Rotation, scale: float
    ) -> None:
        block, width, heads, settings = f"blk.{layer}.attn", config.width, config.heads, config.settings
        size, value_size = (settings.size(f"attention.{part}_length_mla") for part in ("key", "value"))
        rank = latent_rank(settings, "attention.kv_lora_rank")
        query_rank = optional_size(settings, "attention.q_lora_rank")
        if size <= rope.size:
            raise settings.error(f"a head of {size} has no room beside its {rope.size} rotated elements")
        self.rope, self.query_columns = rope, query_rank or heads * size
        self.norm = RMSNorm(config, weights, f"{block}_norm.weight")
        rows = {f"{block}_q_a" if query_rank else f"{block}_q": self.query_columns}
        self.input = Linear.joined(weights, rows | {f"{block}_kv_a_mqa": rank + rope.size}, width)
        self.query = None
        if query_rank:
            norm = RMSNorm(
                replace(config, width=query_rank, eps=LATENT_EPS), weights, f"{block}_q_a_norm.weight"
            )
            self.query = norm, Linear.load(weights, f"{block}_q_b", heads * size, query_rank)
        self.latent_norm = weights.floats(f"{block}_kv_a_norm.weight", rank)
        self.keys = weights.matrix(f"{block}_k_b.weight", heads, rank, size - rope.size)
        self.values = weights.matrix(f"{block}_v_b.weight", heads, value_size, rank)
        self.output = Linear.load(weights, f"{block}_output", width, heads * value_size)

        row = Heads(rank + rope.size, cache.dtype)
        self.pages = cache.latent(layer, row)
        self.layer = LatentLayer(row, scale * size**-0.5, LATENT_EPS, weights.precision == "fast")

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        projected = self.input.after(self.norm, x)
        q, compressed = projected[:, : self.query_columns], projected[:, self.query_columns :]
        if self.query:
            norm, expand = self.query
            q = expand.after(norm, q)
        mixed = latent_attention(
            q,
            compressed,
            self.pages,
            batch,
            self.layer,
            rope=self.rope,
            norm=self.latent_norm,
            keys=self.keys,
            values=self.values,
        )
        return self.output(mixed, residual=residual)
