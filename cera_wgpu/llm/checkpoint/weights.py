"""Handing a checkpoint's tensors to the blocks of a model, with their names and shapes checked."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from itertools import groupby
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError, MissingTensorError
from cera_wgpu.formats.storage import LARGEST, lay_out
from cera_wgpu.formats.table import F32, Format
from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.checkpoint import entries
from cera_wgpu.llm.checkpoint.entries import FLOATS, Indices
from cera_wgpu.llm.checkpoint.lora import ALWAYS, Lora
from cera_wgpu.llm.checkpoint.quantizing import converted
from cera_wgpu.model_ops.low_rank import Adapters, Selection
from cera_wgpu.runtime.ahead import placeholder
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.progress import Bar, progress_bar
from cera_wgpu.runtime.staging import Uploads
from cera_wgpu.tensor import Tensor

_LAYER = re.compile(r"blk\.(\d+)\.")

Kind = Literal["experts", "table", "matrix"]
"""Of the weights that can lie in host memory. Of a table, a step reads only the rows of its tokens."""


class Residence(NamedTuple):
    """Which of a model's weights one device has."""

    layers: range = range(1 << 31)
    ends: bool = True  # those outside the layers, such as the embedding and the head
    on_host: frozenset[str] = frozenset()
    slots: Mapping[int, int] = {}  # of each layer's cache of experts


NOWHERE = Residence(range(0), ends=False)


def blank(device: Device, format: Format, shape: tuple[int, ...]) -> Tensor:
    """Returns a Tensor that has no memory, for a trace."""
    layout = lay_out(format, shape, device.profile.binding_bytes)
    return Tensor(device, layout, tuple(map(placeholder, layout.shard_bytes())))


class HandedOut(NamedTuple):
    name: str
    layer: int  # or -1
    kind: Kind | None
    tensor: Tensor


def byte_progress(label: str, tensors: Iterable[Entry], hidden: bool = False) -> Bar:
    """Returns a bar over the tensors' bytes."""
    size = sum(entry.nbytes for entry in tensors)
    return progress_bar(
        desc=label, total=size, unit="B", unit_scale=True, leave=False, delay=0.5, hidden=hidden
    )


class Weights:
    """Hands out each tensor once. Whatever is left at `close` would have been ignored, so it is refused.

    Only the tensors of the `residence` are uploaded. The others have a shape and no content, so with NOWHERE
    a model can be checked and measured before any upload.
    """

    def __init__(
        self,
        tensors: Mapping[str, Entry],
        device: Device,
        precision: str,
        residence: Residence,
        adapters: Mapping[str, Mapping[str, Lora]] = {},
        uploads: Uploads | None = None,
    ) -> None:
        self._uploads = uploads
        self.adapters = Adapters(
            tuple(adapters), Selection(ALWAYS in adapters), Selection(ALWAYS in adapters)
        )
        self._loras = [dict(loras) for loras in adapters.values()]
        self.device, self.precision, self.residence = device, precision, residence
        self.handed_out: list[HandedOut] = []
        # An input_scale is for hardware that rounds the activations to NVFP4 too, which is never done here.
        self._left = {name: entry for name, entry in tensors.items() if not name.endswith(".input_scale")}
        self._untied = "output.weight" in tensors
        self._progress = byte_progress("loading", tensors.values(), hidden=residence == NOWHERE)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def rows(self, name: str) -> int:
        """Returns the number of rows of a matrix, or of each matrix of a stack."""
        return sum(self._entry(name).shape[-2:-1])

    def discard(self, *starts: str) -> None:
        """Leaves out the tensors whose names start so, which the model's own code does not use either."""
        self._left = {name: entry for name, entry in self._left.items() if not name.startswith(starts)}
        self._loras = [{k: v for k, v in each.items() if not k.startswith(starts)} for each in self._loras]

    def duplicate(self, name: str, other: str) -> None:
        """Offers a tensor under a second name too, for a layer that may be on another device."""
        self._left[other] = self._entry(name)

    def reshape(self, name: str, stored: tuple[int, ...], shape: tuple[int, ...]) -> None:
        self._left[name] = replace(self._check(name, *stored), shape=shape)

    def split(self, name: str, shape: tuple[int, ...], parts: Mapping[str, Indices]) -> None:
        """Replaces a tensor by others, each made of some of its rows."""
        entry = self._take(name, *shape)
        self._progress.update(-entry.nbytes)
        if twice := parts.keys() & self._left.keys():
            raise FormatError(f"the model has both {name!r} and {min(twice)!r}")
        self._left |= {part: entries.rows(entry, indices) for part, indices in parts.items()}
        for loras in self._loras:
            if lora := loras.pop(name, None):
                loras |= {part: lora.rows(indices) for part, indices in parts.items()}
        if scale := self._left.pop(name.removesuffix("weight") + "scale", None):
            self._left |= {part.removesuffix("weight") + "scale": scale for part in parts}

    def unfuse(self, name: str, rows: Mapping[str, int], columns: int, *outer: int) -> None:
        """If there is such a tensor, replaces it by the matrices that lie one below the other in it."""
        if name in self:
            self._check(name, *outer, total := sum(rows.values()), columns)
            parts = np.split(np.arange(total), np.cumsum(list(rows.values())))
            self.split(name, (*outer, total, columns), dict(zip(rows, parts)))

    def _entry(self, name: str) -> Entry:
        if name not in self._left:
            raise MissingTensorError(f"the model has no tensor {name!r}")
        return self._left[name]

    def _check(self, name: str, *shape: int) -> Entry:
        if (entry := self._entry(name)).shape != shape:
            raise FormatError(f"tensor {name!r} has shape {entry.shape}, and the model's sizes need {shape}")
        return entry

    def _take(self, name: str, *shape: int) -> Entry:
        self._progress.update(self._check(name, *shape).nbytes)
        return self._left.pop(name)

    def _upload(self, name: str, entry: Entry, kind: Kind | None = None) -> Tensor:
        if kind and name.startswith(("v.", "mm.")):  # a vision tower, which no step of text reads at all
            kind = "table"
        layer = int(found[1]) if (found := _LAYER.match(name)) else -1
        if layer in self.residence.layers or (layer < 0 and self.residence.ends):
            tensor = entry.upload(self.device, name in self.residence.on_host, self._uploads)
        else:
            tensor = blank(self.device, entry.format, entry.shape)
        self.handed_out.append(HandedOut(name, layer, kind, tensor))
        return tensor

    def matrix(self, name: str, *shape: int) -> Tensor:
        gathered = name == "token_embd.weight" and self._untied
        kind: Kind = "experts" if "_exps." in name else "table" if gathered else "matrix"
        return self._upload(name, self._take(name, *shape), kind)

    def table(self, name: str, rows: int, columns: int) -> list[Tensor]:
        """Returns a matrix in as many ranges of its columns as keep each within 32-bit indices."""
        entry = self._take(name, rows, columns)
        if entry.format.quantized or rows * columns <= LARGEST:
            return [self._upload(name, entry, "table")]
        parts = np.array_split(np.arange(columns), -(-columns // max(LARGEST // rows, 1)))
        return [self._upload(f"{name}[{part[0]}:]", entries.columns(entry, part), "table") for part in parts]

    def stacked(self, rows: Mapping[str, int], columns: int) -> tuple[Tensor, ...]:
        """Returns the matrices, with neighbours of one format as one, so that one matmul serves them."""
        taken = {name: self._take(name, count, columns) for name, count in rows.items()}
        runs = [list(names) for _, names in groupby(taken, lambda name: taken[name].format)]
        return tuple(
            self._upload(run[0], entries.joined([taken[name] for name in run]), "matrix") for run in runs
        )

    def joined(self, sizes: Mapping[str, int]) -> Tensor:
        """Returns vectors, such as the weights of norms or biases, end to end in f32."""
        vectors = [self._in_f32(name, self._take(name, size)) for name, size in sizes.items()]
        return self._upload(min(sizes), entries.joined(vectors))

    def floats(self, name: str, *shape: int, scale: float = 1.0) -> Tensor:
        """Returns a small tensor in f32, times `scale`."""
        entry = self._in_f32(name, self._take(name, *shape))
        return self._upload(
            name, entry if scale == 1 else entries.mapped(entry, lambda values: values * scale)
        )

    def constant(self, name: str, values: NDArray[Any]) -> Tensor:
        """Returns values that were computed on the host, in f32."""
        return self._upload(name, entries.from_values(values))

    def take_loras(self, name: str) -> list[Lora | None]:
        """Returns each adapter's change to a matrix."""
        return [loras.pop(name, None) for loras in self._loras]

    def made(self, name: str, entry: Entry) -> Tensor:
        """Returns a tensor that a block has put together."""
        return self._upload(name, entry)

    def optional(self, name: str, *shape: int) -> Tensor | None:
        return self.floats(name, *shape) if name in self else None

    def values(self, name: str, *shape: int) -> NDArray[np.float64]:
        """Returns a small tensor of floats on the host."""
        if (entry := self._take(name, *shape)).format not in FLOATS:
            raise FormatError(f"tensor {name!r} must hold floats, got {entry.format}")
        return entries.floats(entry, 0, prod(shape)).astype(np.float64).reshape(shape)

    def scales(self, name: str, count: int = 1) -> NDArray[np.float64]:
        """Returns the factors that NVFP4 files keep beside a matrix, or each expert's. The default is 1."""
        return self.values(f"{name}.scale", count) if f"{name}.scale" in self else np.ones(count)

    def _in_f32(self, name: str, entry: Entry) -> Entry:
        if entry.format in FLOATS:
            return converted(name, entry, F32)
        data = cache(lambda: entry.upload(self.device).numpy().astype(np.float32).ravel().view(np.uint8))
        return Entry(F32, entry.shape, lambda start, stop: data()[start:stop])

    def close(self) -> None:
        self._progress.close()
        if unapplied := [name for loras in self._loras for name in loras]:
            raise FormatError(
                f"an adapter of {unapplied[0]!r:.200} is not supported, since that is no projection"
            )
        if self._left:
            raise FormatError(
                f"this architecture has no use for the model's {', '.join(list(self._left)[:4])}"
            )
