"""The manual's bound of "fast", on the inputs of every linear layer of SmolLM2-135M."""

import numpy as np
import pytest
from support import forced

import cera_wgpu as cw
from cera_wgpu.tuning.reference import row_error

pytestmark = pytest.mark.models

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "<|im_start|>user\nThe capital of Japan is 東京.\n\n\n    def f(x):\n        return 1024<|im_end|>\n"


@pytest.fixture(scope="module")
def layers():
    """Each layer's input, and its weight."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, found = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32), []
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda linear, x: found.append((x[0][0].numpy(), linear.weight)))
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(REPOSITORY)(TEXT, return_tensors="pt"))
    assert len(found) == 30 * 7 + 1
    return found


@pytest.mark.parametrize(("variant", "bound"), [("tiled-int8", 3e-2), ("matrix", 5e-3)])
def test_every_layer_is_within_the_bound(layers, variant, bound):
    errors = []
    for x, weight in layers:
        w = cw.quantize(weight[:4096], "q8_0")
        with forced(variant):
            y = cw.linear(x, w, precision="fast").numpy()
        values = w.numpy().astype(np.float64)
        typical = np.linalg.norm(x, axis=-1) * np.linalg.norm(values) / x.shape[-1] ** 0.5
        errors.append(row_error(y, x @ values.T, typical))
    print(f"the largest error is {max(errors):.2e}")
    assert bound / 30 < max(errors) <= bound  # the lower limit shows that the kernel did round
