"""What a buffer takes of a GPU's memory, as each runtime's allocator rounds it. Measured on Vulkan."""

DAWN_SHARED_BYTES = 4 << 20  # Dawn packs smaller buffers into heaps, and never returns those to the driver
WGPU_BLOCK_BYTES = 256 << 20  # wgpu packs buffers into blocks of this size


def footprint(size: int, backend: str, dawn: bool) -> int:
    """Returns the most that a buffer of this size takes, with its share of the gaps between buffers."""
    alignment = 256 if backend == "vulkan" else 64 << 10
    size = -(-size // alignment) * alignment
    if backend not in ("vulkan", "dx12"):
        return size
    if dawn and size < DAWN_SHARED_BYTES:
        return 1 << (size - 1).bit_length()
    if dawn or size > WGPU_BLOCK_BYTES:
        return size + (size >> 10)  # for the page tables
    if size > WGPU_BLOCK_BYTES // 4:  # a model has too few small buffers to fill such gaps
        return WGPU_BLOCK_BYTES // (WGPU_BLOCK_BYTES // size)
    return size + (size >> 5)
