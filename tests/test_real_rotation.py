"""A format's long prompts may be rotated only if that adds little to the format's own error, on real models.

transformers runs the models, with the kernels' arithmetic as tests/rotating.py has it.
"""

import pytest
from rotating import rotated_and_rounded
from support import DATA

import cera_wgpu as cw
from cera_wgpu.formats.table import lookup
from cera_wgpu.planning.rotation import FORMATS

pytestmark = pytest.mark.models

TEXT = (DATA / "passage.txt").read_text("utf-8")


@pytest.mark.parametrize(
    "repository", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"]
)
def test_rotation_adds_under_three_percent_to_the_kl_divergence(repository):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32).requires_grad_(False)
    # A few tokens decide much of a divergence, so the passage is read twice, in two orders.
    texts = TEXT, "\n\n".join(reversed(TEXT.split("\n\n")))
    prompts = [
        AutoTokenizer.from_pretrained(repository)(text, return_tensors="pt").input_ids for text in texts
    ]
    originals = {
        each: each.weight.data for each in model.model.modules() if isinstance(each, torch.nn.Linear)
    }

    def logprobs():
        return torch.cat([model(ids).logits[0] for ids in prompts]).log_softmax(-1)

    def divergence(p, q):
        return float((p.exp() * (p - q)).sum(-1).mean())

    def rotated(tensor):
        return torch.from_numpy(rotated_and_rounded(tensor.numpy()))

    plain = logprobs()
    for dtype in FORMATS:
        layers = [layer for layer in originals if layer.in_features % lookup(dtype).block == 0]
        for layer in layers:
            layer.weight.data = torch.from_numpy(cw.quantize(originals[layer].numpy(), dtype).numpy())
        quantized = logprobs()
        hooks = [layer.register_forward_pre_hook(lambda _, inputs: rotated(*inputs)) for layer in layers]
        for layer in layers:
            layer.weight.data = rotated(layer.weight.data)
        own, added = divergence(plain, quantized), divergence(quantized, logprobs())
        print(f"{dtype}: rotation has {added:.5f} beside the format's {own:.4f}, which is {added / own:.1%}")
        assert 0 < added < 0.03 * own, dtype
        for layer, hook in zip(layers, hooks):
            layer.weight.data = originals[layer]
            hook.remove()
