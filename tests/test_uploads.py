"""Large uploads: threads read them into staging buffers, and a GPU repacks them itself."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import poisoned
from support import QUANTIZED, normal

import cera_wgpu as cw
from cera_wgpu.formats import transfer
from cera_wgpu.formats.table import lookup
from cera_wgpu.runtime.staging import Uploads
from cera_wgpu.tensor import streamed


@pytest.fixture(scope="module")
def small_batches():
    device = poisoned(cw.Device(limits={"max-storage-buffer-binding-size": 400 << 10}))
    device.executor.staging.capacity = 128 << 10
    return device


@pytest.fixture(params=["on the host", "on the GPU"])
def target(request, small_batches, monkeypatch):
    """A device on which a tensor of 1 MB has several shards, batches and parts."""
    executor = small_batches.executor
    monkeypatch.setattr(executor, "profile", replace(executor.profile, cpu="host" in request.param))
    for name in "LEAST_PIECE_BYTES", "LARGE_QUANTIZED_BYTES", "LARGE_PLAIN_BYTES":
        monkeypatch.setattr(transfer, name, 4096)
    monkeypatch.setattr(small_batches.stream.device.queue, "write_buffer", only_small(small_batches))
    if "GPU" in request.param:
        monkeypatch.setattr(transfer, "pack", None)
    return small_batches


def only_small(device):
    """Fails an upload that misses the staging buffers. Poison, codebooks and uniforms still get through."""
    write = device.stream.device.queue.write_buffer

    def checked(buffer, offset, data):
        assert len(data) <= 16384 or not bytes(data).strip(b"\xff")
        write(buffer, offset, data)

    return checked


@pytest.mark.parametrize("dtype", [*QUANTIZED, "f16"])
def test_every_byte_arrives(target, dtype):
    format = lookup(dtype)
    k = 3 * format.block
    shape = (500_000 // format.nbytes((k,)) // 8 * 8 + 3, k)  # the last tile is short, and a word may be
    data = np.random.default_rng(0).bytes(format.nbytes(shape))
    tensor = cw.from_blocks(data, dtype, shape, device=target)
    assert len(tensor.shards) > 1
    assert tensor.to_blocks() == data


def test_an_upload_within_a_compiled_function_happens_once_and_at_once(target):
    values = np.rint(normal(512, 64) * 20)
    values[:, ::32] = 127

    def rows(ids):
        return cw.take(cw.quantize(values, "q8_0", device=target), ids)

    ids = cw.array([0, 511], device=target)
    assert "repack" not in str(cw.explain(rows, ids))
    np.testing.assert_array_equal(cw.compile(rows)(ids), values[[0, 511]])


def test_tensors_that_are_read_side_by_side_all_arrive(target):
    format, rng = lookup("q8_0"), np.random.default_rng(0)
    contents = [rng.integers(0, 256, format.nbytes((rows, 64)), np.uint8) for rows in (4096, 9000, 200)]

    def reader(data):
        return transfer.DirectReader(lambda start, into: np.copyto(into, data[start : start + len(into)]))

    with Uploads() as uploads:
        tensors = [streamed(reader(d), format, (len(d) // 68, 64), target, uploads=uploads) for d in contents]
    assert [tensor.to_blocks() for tensor in tensors] == [data.tobytes() for data in contents]


def test_a_readers_first_error_is_raised_and_the_device_goes_on(target):
    format, shape = lookup("q8_0"), (4096, 64)

    def read(start, stop):
        if stop > 200_000:
            raise cw.FormatError(f"damaged: {start <= 200_000}")
        return np.zeros(stop - start, np.uint8)

    used = target.memory_used
    with pytest.raises(cw.FormatError, match="damaged: True"):
        streamed(read, format, shape, target)
    data = np.random.default_rng(0).bytes(format.nbytes(shape))
    assert cw.from_blocks(data, "q8_0", shape, device=target).to_blocks() == data
    assert target.memory_used == used
