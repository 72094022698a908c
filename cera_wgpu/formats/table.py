"""The formats: one row each, with its block geometry and the planes that it is split into on the GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError, ShapeError, did_you_mean
from cera_wgpu.formats import codebooks


@dataclass(frozen=True)
class Plane:
    """Bytes `offset` to `offset + size` of every block, cut into `parts` elements.

    The runs of a block share its elements evenly, and the format's template sees its run's element as `name`.

    `regroup` is (bits, GGML's span, our span) for fields narrower than a byte. With a span of s, field i of
    a group lies in byte `i % s`, at bit `bits * (i // s)`. Regrouping puts a run's fields in one element.
    """

    name: str
    offset: int
    size: int
    parts: int = 1
    regroup: tuple[int, int, int] | None = None

    @property
    def unit(self) -> int:
        """Bytes an element: 1, 2, 4, 8 or 16."""
        return self.size // self.parts


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """A dtype. A quantized one's template gives bytes q, and a weight is `(q - zero) * scale + offset`."""

    name: str
    ggml_id: int
    block: int
    block_bytes: int
    planes: tuple[Plane, ...] = ()
    zero: int = 0
    signed: bool = False  # q can be negative
    two_scales: bool = False  # the two halves of a run differ in scale or offset
    offsets: bool = False  # the offset can be other than 0
    wide: bool = False  # the scale spans f32's range, so it comes as two factors
    nibbles: bool = False  # q is the low nibbles of the plane `qs`, and then the high ones
    codebook: Callable[[], NDArray[np.uint32]] | None = None

    def __repr__(self) -> str:
        return self.name

    @property
    def quantized(self) -> bool:
        return self.block > 1

    @property
    def integral(self) -> bool:
        """Whether kernels read it as i32."""
        return self is I32 or self is BOOL

    def nbytes(self, shape: tuple[int, ...]) -> int:
        """GGML's size of a tensor of this shape."""
        if self.quantized and (not shape or shape[-1] % self.block):
            raise ShapeError(
                f"{self} needs a last axis that is a multiple of {self.block}, got shape {shape}"
            )
        return prod(shape) // self.block * self.block_bytes


def _d(offset: int = 0) -> Plane:
    return Plane("d", offset, 2)


F32 = Format("f32", 0, 1, 4)
F16 = Format("f16", 1, 1, 2)
BF16 = Format("bf16", 30, 1, 2)
I32 = Format("i32", 26, 1, 4)
BOOL = Format("bool", I32.ggml_id, 1, 4)  # GGML has no such type, so it is stored as an i32 of 0 or 1

# fmt: off
_QUANTIZED = (
    Format("q4_0", 2, 32, 18, (Plane("qs", 2, 16), _d()), zero=8, nibbles=True),
    Format("q4_1", 3, 32, 20, (Plane("qs", 4, 16), Plane("dm", 0, 4)), offsets=True, nibbles=True),
    Format("q5_0", 6, 32, 22, (Plane("qs", 6, 16), Plane("qh", 2, 4, 1, (1, 1, 4)), _d()), zero=16),
    Format("q5_1", 7, 32, 24, (Plane("qs", 8, 16), Plane("qh", 4, 4, 1, (1, 1, 4)), Plane("dm", 0, 4)),
           offsets=True),
    Format("q8_0", 8, 32, 34, (Plane("lo", 2, 16), Plane("hi", 18, 16), _d()), signed=True),
    Format("q1_0", 41, 128, 18, (Plane("qs", 2, 16, 4, (1, 1, 4)), _d()), zero=1),
    Format("q2_0", 42, 64, 18, (Plane("qs", 2, 16, 2, (2, 1, 4)), _d()), zero=1),
    Format("q2_k", 10, 256, 84,
           (Plane("qs", 16, 64, 8, (2, 32, 4)), Plane("scales", 0, 16, 8), Plane("dm", 80, 4)),
           two_scales=True, offsets=True),
    Format("q3_k", 11, 256, 110,
           (Plane("qs", 32, 64, 8, (2, 32, 4)), Plane("qh", 0, 32, 8, (1, 32, 4)),
            Plane("scales", 96, 8, 8, (4, 8, 1)), Plane("scales_h", 104, 4, 1, (2, 4, 1)), _d(108)),
           zero=4, two_scales=True),
    Format("q4_k", 12, 256, 144, (Plane("qs", 16, 128, 8, (4, 32, 16)), Plane("header", 0, 16)),
           offsets=True, nibbles=True),
    Format("q5_k", 13, 256, 176,
           (Plane("qs", 48, 128, 8, (4, 32, 16)), Plane("qh", 16, 32, 8, (1, 32, 4)), Plane("header", 0, 16)),
           offsets=True),
    Format("q6_k", 14, 256, 210,
           (Plane("qs", 0, 128, 8, (4, 64, 16)), Plane("qh", 128, 64, 8, (2, 32, 4)),
            Plane("scales", 192, 16, 8), _d(208)),
           zero=32, two_scales=True),
    Format("iq1_s", 19, 256, 50, (Plane("qs", 2, 32, 8), Plane("qh", 34, 16, 8), _d()),
           zero=9, codebook=codebooks.iq1),
    Format("iq1_m", 29, 256, 56, (Plane("qs", 0, 32, 8), Plane("qh", 32, 16, 8), Plane("scales", 48, 8)),
           zero=9, two_scales=True, codebook=codebooks.iq1),
    Format("iq2_xxs", 16, 256, 66, (Plane("qs", 2, 64, 8), _d()), signed=True, codebook=codebooks.iq2_xxs),
    Format("iq2_xs", 17, 256, 74, (Plane("qs", 2, 64, 8), Plane("scales", 66, 8, 8), _d()),
           signed=True, two_scales=True, codebook=codebooks.iq2_xs),
    Format("iq2_s", 22, 256, 82,
           (Plane("qs", 2, 32, 8), Plane("signs", 34, 32, 8), Plane("qh", 66, 8, 8),
            Plane("scales", 74, 8, 8), _d()),
           signed=True, two_scales=True, codebook=codebooks.iq2_s),
    Format("iq3_xxs", 18, 256, 98, (Plane("qs", 2, 64, 8), Plane("signs", 66, 32, 8), _d()),
           signed=True, codebook=codebooks.iq3_xxs),
    Format("iq3_s", 21, 256, 110,
           (Plane("qs", 2, 64, 8), Plane("signs", 74, 32, 8), Plane("qh", 66, 8, 8), Plane("scales", 106, 4),
            _d()),
           signed=True, codebook=codebooks.iq3_s),
    Format("iq4_nl", 20, 32, 18, (Plane("qs", 2, 16, 1, (4, 16, 1)), _d()),
           signed=True, codebook=codebooks.iq4),
    Format("iq4_xs", 23, 256, 136, (Plane("qs", 8, 128, 8, (4, 16, 1)), Plane("header", 0, 8)),
           signed=True, codebook=codebooks.iq4),
    Format("mxfp4", 39, 32, 17, (Plane("qs", 1, 16), Plane("e", 0, 1)), zero=16, wide=True),
    Format("nvfp4", 40, 64, 36, (Plane("qs", 4, 32, 2, (4, 8, 1)), Plane("scales", 0, 4, 2)),
           signed=True, two_scales=True, codebook=codebooks.fp4),
    Format("tq1_0", 34, 256, 54,
           (Plane("qa", 0, 16), Plane("qb", 16, 16), Plane("qc", 32, 16), Plane("qh", 48, 4), _d(52)),
           zero=1),
    Format("tq2_0", 35, 256, 66, (Plane("qs", 0, 64, 8, (2, 32, 4)), _d(64)), zero=1),
)
# fmt: on

FORMATS = {format.name: format for format in (F32, F16, BF16, I32, *_QUANTIZED)}
BY_GGML_ID = {format.ggml_id: format for format in FORMATS.values()}
DTYPES = {**FORMATS, BOOL.name: BOOL}


def lookup(dtype: object) -> Format:
    """The format that a dtype names, in any letter case."""
    if isinstance(dtype, str) and dtype.lower() in DTYPES:
        return DTYPES[dtype.lower()]
    near = did_you_mean(dtype, FORMATS)
    raise FormatError(f"unknown dtype {dtype!r}{near}; the dtypes are {', '.join(DTYPES)}")
