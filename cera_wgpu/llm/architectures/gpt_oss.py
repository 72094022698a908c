"""gpt-oss: attention with sinks, a window on every other layer, YaRN, and experts with a clamped SwiGLU."""

import numpy as np

from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.blocks import Attention, Cache, Embedding, Experts, Head, rope_of
from cera_wgpu.llm.loading import entries
from cera_wgpu.llm.loading.checkpoint import Config
from cera_wgpu.llm.loading.conversion import Conversion
from cera_wgpu.llm.loading.settings import Settings
from cera_wgpu.llm.loading.weights import Weights
from cera_wgpu.nn.batch import Batch
from cera_wgpu.tensor import Tensor


class GptOss:
    def __init__(self, config: Config, weights: Weights, cache: Cache) -> None:
        rope, window = rope_of(config, weights, truncate=False), config.window()
        bias = "blk.0.attn_q.bias" in weights
        self.embedding = Embedding(config, weights)
        self.layers = []
        for i in range(config.layers):
            its_window = window if config.slides(i, period=2) else None
            attention = Attention(config, weights, i, cache, rope, bias=bias, sinks=True, window=its_window)
            experts = Experts(config, weights, i, norm="post_attention_norm", activation="swiglu_oai")
            self.layers.append((attention, experts))
        self.head = Head(config, weights, self.embedding)

    def __call__(self, ids: Tensor, batch: Batch) -> Tensor:
        x = self.embedding(ids)
        for attention, experts in self.layers:
            x = attention(x, batch, residual=x)
            x = experts(x, residual=x)
        return x


def from_transformers(config: Settings) -> Conversion:
    yarn = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
    defaults = {"head_dim": 64, "rms_norm_eps": 1e-5, "sliding_window": 128, "rope_theta": 150000.0}
    conversion = Conversion(config, "gpt-oss", **defaults, rope_parameters=yarn)
    config.expect("swiglu_limit", 7, "this limit of SwiGLU")
    config.expect("swiglu_alpha", 1.702, "this slope of SwiGLU")
    conversion.add_rope()
    conversion.add_window(period=2)
    conversion.add_experts(conversion.expert_count())
    conversion.names["self_attn.sinks"] = "attn_sinks.weight"
    conversion.edits.append((("gate_up_exps.weight", "gate_up_exps.bias"), _alternate))
    conversion.edit(
        "_exps.weight", to=lambda entry: entries.transposed(entry) if len(entry.shape) == 3 else entry
    )
    return conversion


def _alternate(name: str, entry: Entry) -> dict[str, Entry]:
    """transformers has a column for each output, and those of the gate and of up take turns."""
    count = entry.shape[-1] if entry.shape and entry.nbytes else 0
    parts = enumerate((name.replace("gate_up", "gate"), name.replace("gate_up", "up")))
    return {
        part: entries.columns(entry, np.arange(first, count, 2)) if count else entry for first, part in parts
    }
