"""A transformers model whose linear layers are quantized and run on the GPU, while PyTorch runs the rest.

python examples/hub_pytorch_layers.py
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from cera_wgpu.torch import quantize_linears

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer, model = (
    AutoTokenizer.from_pretrained(NAME),
    AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"),
)
prompt = tokenizer("The capital of France is", return_tensors="pt")

with torch.inference_mode():
    before = model(**prompt).logits
    quantize_linears(model, "q8_0")
    error = float((model(**prompt).logits - before).norm() / before.norm())
    print(tokenizer.decode(model.generate(**prompt, max_new_tokens=4, do_sample=False)[0]))

print(model.model.layers[0].mlp)
print(f"the logits moved by {error:.1%}")
if not error < 0.1:
    sys.exit("wrong result: 8-bit weights should move them by a few percent")
