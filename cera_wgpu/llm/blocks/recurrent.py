"""The layers that mix tokens through a state of a fixed size."""

from cera_wgpu.llm.blocks.cache import Cache
from cera_wgpu.llm.blocks.linear import Linear
from cera_wgpu.llm.blocks.norms import RMSNorm
from cera_wgpu.llm.checkpoint.config import Config
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.batch import Batch
from cera_wgpu.model_ops.recurrent import gated_delta_rule, short_conv
from cera_wgpu.tensor import Tensor

MOST_TAPS, LARGEST_DELTA_HEAD = 16, 256


def conv_taps(settings: Settings, key: str) -> int:
    if not 2 <= (taps := settings.size(key)) <= MOST_TAPS:
        raise settings.unsupported(key, f"a convolution of other than 2 to {MOST_TAPS} tokens")
    return taps


class ShortConv:
    """Returns output(c * conv(b * v)) + residual, where b, c and v are projections of rms_norm(x)."""

    def __init__(self, config: Config, weights: Weights, layer: int, cache: Cache) -> None:
        block, width, taps = f"blk.{layer}", config.width, conv_taps(config.settings, "shortconv.l_cache")
        self.norm = RMSNorm(config, weights, f"{block}.attn_norm.weight")
        self.input = Linear.load(weights, f"{block}.shortconv.in_proj", 3 * width, width)
        self.conv = weights.floats(f"{block}.shortconv.conv.weight", width, taps)
        self.output = Linear.load(weights, f"{block}.shortconv.out_proj", width, width)
        self.inputs = cache.recurrent(layer, (taps - 1) * width)

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        projected = self.input.after(self.norm, x)
        mixed = short_conv(projected, self.conv, self.inputs, batch, gated=True)
        return self.output(mixed, residual=residual)


class GatedDeltaNet:
    """Returns the residual plus the gated delta rule's attention, after a short convolution of Q, K and V."""

    def __init__(self, config: Config, weights: Weights, layer: int, cache: Cache) -> None:
        block, width, settings = f"blk.{layer}", config.width, config.settings
        taps = conv_taps(settings, "ssm.conv_kernel")
        self.key_heads, key_size = settings.size("ssm.group_count"), settings.size("ssm.state_size")
        heads, values = settings.size("ssm.time_step_rank"), settings.size("ssm.inner_size")
        if key_size % 4 or max(key_size, values // heads) > LARGEST_DELTA_HEAD:
            raise settings.unsupported(
                "ssm.state_size", f"a delta net with heads of {key_size} by {values // heads}"
            )
        if values % heads or heads % self.key_heads:
            raise settings.error(
                f"{values} values cannot form {heads} heads that share {self.key_heads} key heads"
            )
        self.channels = 2 * self.key_heads * key_size + values

        wide = {f"{block}.attn_qkv.weight": self.channels, f"{block}.attn_gate.weight": values}
        narrow = {f"{block}.ssm_beta.weight": heads, f"{block}.ssm_alpha.weight": heads}
        weights.unfuse(f"{block}.attn_qkv_gate.weight", wide, width)
        weights.unfuse(f"{block}.ssm_beta_alpha.weight", narrow, width)
        self.norm = RMSNorm(config, weights, f"{block}.attn_norm.weight")
        rows = {name.removesuffix(".weight"): count for name, count in (wide | narrow).items()}
        self.input = Linear.joined(weights, rows, width)
        self.conv = weights.floats(f"{block}.ssm_conv1d.weight", self.channels, taps)
        self.rates = weights.joined({f"{block}.ssm_a": heads, f"{block}.ssm_dt.bias": heads})
        self.output_norm = weights.floats(f"{block}.ssm_norm.weight", values // heads)
        self.output = Linear.load(weights, f"{block}.ssm_out", width, values)
        self.inputs = cache.recurrent(layer, (taps - 1) * self.channels)
        self.state = cache.recurrent(layer, key_size * values)

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        projected = self.input.after(self.norm, x)
        qkv = short_conv(projected, self.conv, self.inputs, batch, gated=False)
        operands = qkv, projected[:, self.channels :], self.rates, self.output_norm, self.state
        mixed = gated_delta_rule(*operands, batch, key_heads=self.key_heads, eps=self.norm.eps)
        return self.output(mixed, residual=residual)
