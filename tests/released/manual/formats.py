import numpy as np

import cera_wgpu as cw

weights = np.random.default_rng(0).standard_normal((64, 512))
w = cw.quantize(weights, "q4_k")
values = w.numpy()  # float32
blocks = w.to_blocks()  # GGML's bytes
same = cw.from_blocks(blocks, "q4_k", (64, 512))


layer = cw.load_gguf("examples/data/smollm2_layer.gguf")
print(layer.metadata["general.name"], list(layer))

w = layer["weight.q6_k"]  # read and uploaded now
y = cw.linear(layer["input"], w)
