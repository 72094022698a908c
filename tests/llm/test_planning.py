"""Planning a whole model for a GPU that is not present, from its DeviceProfile alone."""

import pytest
from absent import GPUS, absent, untuned
from tiny import Tiny

import cera_wgpu as cw


@pytest.mark.parametrize("name", ["small limits", "H100", "Mac"])
def test_a_model_is_planned_from_a_profile(name, tmp_path):
    gpu = GPUS[name]
    device = absent(gpu)
    with untuned():
        cw.llm.load(Tiny().gguf(tmp_path / "model.gguf"), device=device)
    kernels = {kernel for call in device.pipelines.compile_ahead.mock_calls for kernel, _ in call.args[0]}
    variants = {kernel.variant for kernel in kernels}
    assert {"take", "gemv", "attention_decode", "draw"} <= variants
    assert ("matrix" in variants) == ("attention_matrix" in variants) == bool(gpu.matrix)
    assert all(kernel.fits(gpu) for kernel in kernels)
