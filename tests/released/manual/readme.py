import numpy as np
import cera_wgpu as cw

tensors = cw.load_gguf("examples/data/smollm2_layer.gguf")
w = tensors["weight.q4_0"]  # (97, 1536), and it stays quantized on the GPU
x = np.ones((4, 1536), np.float32)

y = cw.linear(x, w, activation="silu")  # returns at once
z = cw.linear(x, w, precision="fast")  # may round x to int8
print(y.numpy().shape, z.numpy()[0, :3])  # waits for the GPU
