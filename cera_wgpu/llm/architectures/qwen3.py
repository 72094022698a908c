"""Qwen3's dense models."""

from cera_wgpu.llm.decoder import Decoder
from cera_wgpu.llm.loading.weights import Weights
from cera_wgpu.tensor import Tensor, array


class Qwen3(Decoder):
    """Normalizes each head of Q and of K before RoPE."""

    def head_gains(self, weights: Weights, block: str) -> Tensor:
        gains = [weights.values(f"{block}.attn_{name}_norm.weight", self.config.head_size) for name in "qk"]
        return array(gains, device=weights.device)
