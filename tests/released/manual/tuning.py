import numpy as np
import cera_wgpu as cw

w = cw.quantize(np.random.default_rng(0).standard_normal((512, 512)), "q4_0")
print(cw.tune(cw.linear, np.ones((8, 512)), w, precision="fast", seconds=5))
