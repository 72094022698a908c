"""The format of a weight whose rows are no whole number of the wanted format's blocks."""

from cera_wgpu.formats.table import FORMATS, Format

SUBSTITUTES = tuple(FORMATS[name] for name in ("q4_0", "q5_0", "q8_0"))  # blocks of 32, coarsest first


def fitting(format: Format, columns: int) -> Format | None:
    """The format itself if it fits, or else the next finer one that does. None leaves it in floats."""
    finer = (f for f in SUBSTITUTES if f.block_bytes / f.block > format.block_bytes / format.block)
    return next((f for f in (format, *finer) if columns % f.block == 0), None)
