"""Rotary position embeddings."""

from collections.abc import Iterable, Mapping
from typing import Any

from numpy.typing import NDArray

from cera_wgpu.errors import FormatError, LimitError, ShapeError
from cera_wgpu.formats.table import F32
from cera_wgpu.kernels.cache import Rotate
from cera_wgpu.model_ops.buffers import in_one_binding
from cera_wgpu.model_ops.rope import POSITIONS, Rotation, base_frequencies, llama3_divisors
from cera_wgpu.nn.checks import amount, count, tokens_in
from cera_wgpu.ops import checks
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import as_f32, in_fewest_shards
from cera_wgpu.planning.views import View
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Operand, Tensor, array

LARGEST_HEAD = 1 << 14


class Rope(Rotation):
    """Rotates pair i of a head by position * base ** (-2i / head_size).

    `pairing` is "adjacent" (elements 2i and 2i + 1) or "halves" (i and i + head_size / 2). `scaling` is
    {"type": "linear", "factor"}, {"type": "llama3", "factor", "low_freq_factor", "high_freq_factor",
    "original_max_position_embeddings"}, or {"type": "divisors", "divisors"} with one for each frequency.
    """

    def __init__(
        self,
        head_size: int,
        base: float = 10000.0,
        *,
        pairing: str = "adjacent",
        scaling: Mapping[str, Any] | None = None,
        device: Device | None = None,
    ) -> None:
        if count("head_size", head_size, 2) % 2:
            raise ShapeError(f"RoPE needs an even head size, got {head_size}")
        if head_size > LARGEST_HEAD:
            raise LimitError(f"RoPE takes a head size up to {LARGEST_HEAD}, got {head_size}")
        if pairing not in ("adjacent", "halves"):
            raise FormatError(f"unknown RoPE pairing {pairing!r}; it is 'adjacent' or 'halves'")
        frequencies = base_frequencies(int(head_size), amount("base", base, 1e-30))
        if scaling is not None:
            frequencies /= _divisors(frequencies, scaling)
        super().__init__(frequencies, pairing, device)

    def __call__(self, x: Operand, position: int = 0) -> Tensor:
        """Returns x, of shape (tokens, heads, head_size), rotated. Its first token is at `position`."""
        if count("position", position, 0) + tokens_in(x) > POSITIONS:
            raise LimitError(f"RoPE takes positions below {POSITIONS}, got {position}")
        first = array([position], device=self.turns.device)
        result: Tensor = launch(_plan, (x, self.turns, first), self.size, self.pairing)
        return result


def _divisors(frequencies: NDArray[Any], scaling: Mapping[str, Any]) -> Any:
    def field(name: str) -> float:
        return amount(f"the RoPE scaling's {name}", scaling.get(name), 1e-30)

    if not isinstance(scaling, Mapping):
        raise FormatError(f"a RoPE scaling is a mapping with a 'type', got {scaling!r}")
    kind = scaling.get("type")
    if kind == "linear":
        return field("factor")
    if kind == "llama3":
        names = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
        return llama3_divisors(frequencies, *map(field, names))
    if kind == "divisors":
        if not isinstance(given := scaling.get("divisors"), Iterable):
            raise FormatError(f"RoPE needs a list of divisors, got {given!r}")
        divisors = [amount("a RoPE divisor", divisor, 1e-30) for divisor in given]
        if len(divisors) != len(frequencies):
            raise ShapeError(f"RoPE needs {len(frequencies)} divisors, got {len(divisors)}")
        return divisors
    raise FormatError(f"unknown RoPE scaling {kind!r}; the scalings are linear, llama3 and divisors")


def _plan(plan: Builder, x: View, turns: View, position: View, head_size: int, pairing: str) -> View:
    checks.floats(x=x)
    if len(x.shape) != 3 or x.shape[2] != head_size:
        raise ShapeError(f"RoPE needs x of shape (tokens, heads, {head_size}), got {x.shape}")
    out = in_one_binding(plan.tensor(F32, x.shape))
    bindings = {
        "x": as_f32(plan, in_fewest_shards(plan, x)),
        "turns": in_one_binding(turns),
        "position": position,
        "out": out,
    }
    kernel = Rotate(rotary=head_size, pairing=pairing)
    plan.launch_each(kernel, x.size // 2, bindings, {"heads": x.shape[1]})
    return out
