"""Mamba-2, and its layout in transformers."""

from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np

from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.blocks.cache import Cache
from cera_wgpu.llm.blocks.linear import Linear
from cera_wgpu.llm.blocks.norms import RMSNorm
from cera_wgpu.llm.blocks.recurrent import MOST_TAPS
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.config import Config
from cera_wgpu.llm.checkpoint.conversion import Conversion
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.model_ops.batch import Batch
from cera_wgpu.model_ops.joins import grouped_norm
from cera_wgpu.model_ops.recurrent import selective_scan, short_conv
from cera_wgpu.tensor import Tensor

LARGEST_STATE = 256
KEYS = "ssm.time_step_rank", "ssm.inner_size", "ssm.group_count", "ssm.state_size", "ssm.conv_kernel"
NAMES = {
    "in_proj.weight": "ssm_in.weight",
    "conv1d.weight": "ssm_conv1d.weight",
    "conv1d.bias": "ssm_conv1d.bias",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "dt_bias": "ssm_dt.bias",
    "norm.weight": "ssm_norm.weight",
    "out_proj.weight": "ssm_out.weight",
}


class MambaSizes(NamedTuple):
    """In the order of KEYS."""

    heads: int
    inner: int  # the values of all heads
    groups: int  # of heads, which share B and C
    state: int
    taps: int

    def check(self, settings: Settings) -> None:
        if self.inner % self.heads or self.heads % self.groups:
            raise settings.error(
                f"{self.inner} values cannot form {self.heads} heads in {self.groups} groups"
            )
        if self.state % 4 or self.state > LARGEST_STATE or not 2 <= self.taps <= MOST_TAPS:
            raise settings.error(
                f"Mamba-2 with a state of {self.state} and a convolution of {self.taps} tokens is not "
                f"supported; it takes a multiple of 4 up to {LARGEST_STATE}, and 2 to {MOST_TAPS}"
            )


class Mamba2:
    """Returns the residual plus a selective state space's result for rms_norm(x).

    One projection gives a gate z, the inputs x, B and C, which pass a short convolution, and each head's
    step. The gated result has an RMS norm for each group of heads, with an epsilon of `eps`.
    """

    def __init__(self, config: Config, weights: Weights, layer: int, cache: Cache, eps: float) -> None:
        block, self.eps = f"blk.{layer}.ssm", eps
        self.sizes = MambaSizes(*map(config.settings.size, KEYS))
        self.sizes.check(config.settings)
        heads, inner, groups, state, taps = self.sizes
        channels = inner + 2 * groups * state
        self.norm = RMSNorm(config, weights, f"blk.{layer}.attn_norm.weight")
        self.input = Linear.load(weights, f"{block}_in", inner + channels + heads, config.width)
        self.conv = weights.floats(f"{block}_conv1d.weight", channels, taps)
        self.conv_bias = weights.optional(f"{block}_conv1d.bias", channels)
        for name in f"{block}_a", f"{block}_d":
            weights.reshape(name, (heads, 1), (heads,))
        self.rates = weights.joined({f"{block}_{name}": heads for name in ("a", "d", "dt.bias")})
        self.output_norm = weights.floats(f"{block}_norm.weight", groups, inner // groups)
        self.output = Linear.load(weights, f"{block}_out", config.width, inner)
        self.inputs = cache.recurrent(layer, (taps - 1) * channels)
        self.state = cache.recurrent(layer, state * inner)

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        heads, inner, groups, *_ = self.sizes
        projected = self.input.after(self.norm, x)
        mixed = short_conv(
            projected[:, inner:], self.conv, self.inputs, batch, gated=False, bias=self.conv_bias
        )
        y = selective_scan(
            mixed, projected, self.rates, self.state, batch, head_size=inner // heads, groups=groups
        )
        return self.output(grouped_norm(y, self.output_norm, eps=self.eps), residual=residual)


def add_mamba(conversion: Conversion, module: str, sizes: MambaSizes) -> None:
    """Adds the settings and the tensors of Mamba-2 layers, which transformers keeps in `module`."""
    config = conversion.config
    sizes.check(config)
    for key in "time_step_limit", "mamba_dt_limit":
        if config.get(key) not in (None, [0, inf], [0, {"__float__": "Infinity"}]):
            raise config.unsupported(key, "a limit of Mamba's steps")
    for key in "mamba_proj_bias", "use_bias":
        config.expect(key, False, "a bias in Mamba's projections")
    conversion.settings |= dict(zip(KEYS, sizes))
    conversion.names |= {f"{module}.{theirs}": ours for theirs, ours in NAMES.items()}

    def in_groups(entry: Entry) -> Entry:
        shape = sizes.groups, sizes.inner // sizes.groups
        return replace(entry, shape=shape) if entry.shape == (sizes.inner,) else entry

    conversion.edit(".ssm_a", to=lambda entry: entries.mapped(entry, lambda logs: -np.exp(logs)))
    conversion.edit(".ssm_a", ".ssm_d", to=lambda entry: replace(entry, shape=(*entry.shape, 1)))
    conversion.edit("ssm_conv1d.weight", to=entries.squeezed)
    conversion.edit("ssm_norm.weight", to=in_groups)
