"""Rotary position embeddings."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError, LimitError, ShapeError
from cera_wgpu.formats.table import F32
from cera_wgpu.kernels.cache import Rotate
from cera_wgpu.nn.checks import amount, count, in_one_binding, tokens_in
from cera_wgpu.ops import checks
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import as_f32, in_fewest_shards
from cera_wgpu.planning.views import View
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Operand, Tensor, array

POSITIONS = 1 << 24
LARGEST_HEAD = 1 << 14


class Rope:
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
        frequencies = amount("base", base, 1e-30) ** (-np.arange(0, head_size, 2) / head_size)
        if scaling is not None:
            frequencies = _scaled(frequencies, scaling)
        self._turns = array(_turns(frequencies), device=device)
        self._head_size, self._pairing = int(head_size), pairing

    def __call__(self, x: Operand, position: int = 0) -> Tensor:
        """Returns x, of shape (tokens, heads, head_size), rotated. Its first token is at `position`."""
        if count("position", position, 0) + tokens_in(x) > POSITIONS:
            raise LimitError(f"RoPE takes positions below {POSITIONS}, got {position}")
        first = array([position], device=self._turns.device)
        result: Tensor = launch(_plan, (x, self._turns, first), self._head_size, self._pairing)
        return result


class ModelRope(Rope):
    """A RoPE of any frequencies, whose rotated pairs are also multiplied by `magnitude`.

    With a second row of frequencies, that is for the sequences of more than `switch` tokens.
    """

    def __init__(
        self, frequencies: NDArray[Any], magnitude: float, pairing: str, device: Device, switch: int = 0
    ) -> None:
        self._turns = array(np.concatenate([_turns(row, magnitude) for row in frequencies]), device=device)
        self._head_size, self._pairing, self.switch = 2 * frequencies.shape[1], pairing, switch


def _turns(frequencies: NDArray[Any], magnitude: float = 1.0) -> NDArray[Any]:
    """The table that templates/attention/turn.wgsl reads."""
    angles = np.outer(np.outer([1, 1 << 8, 1 << 16], np.arange(256)), frequencies)
    table = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    table[:256] *= magnitude
    return table


def llama3_divisors(frequencies: NDArray[Any], factor: float, low: float, high: float, context: float) -> Any:
    """Pairs that turn under `low` times in the context are slowed by the factor, and none above `high`."""
    kept = np.interp(context * frequencies / (2 * np.pi), [low, high], [0, 1])
    return 1 / (kept + (1 - kept) / factor)


def _scaled(frequencies: NDArray[Any], scaling: Mapping[str, Any]) -> NDArray[Any]:
    def field(name: str) -> float:
        return amount(f"the RoPE scaling's {name}", scaling.get(name), 1e-30)

    if not isinstance(scaling, Mapping):
        raise FormatError(f"a RoPE scaling is a mapping with a 'type', got {scaling!r}")
    kind = scaling.get("type")
    if kind == "linear":
        return np.asarray(frequencies / field("factor"))
    if kind == "llama3":
        names = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
        return np.asarray(frequencies / llama3_divisors(frequencies, *map(field, names)))
    if kind == "divisors":
        if not isinstance(given := scaling.get("divisors"), Iterable):
            raise FormatError(f"RoPE needs a list of divisors, got {given!r}")
        divisors = [amount("a RoPE divisor", divisor, 1e-30) for divisor in given]
        if len(divisors) != len(frequencies):
            raise ShapeError(f"RoPE needs {len(frequencies)} divisors, got {len(divisors)}")
        return np.asarray(frequencies / divisors)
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
