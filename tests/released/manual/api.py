import numpy as np
import cera_wgpu as cw

rng = np.random.default_rng(0)
x = rng.standard_normal((4, 256))
w = cw.quantize(rng.standard_normal((128, 256)), "q8_0")
y = x @ w.T  # a Tensor; only numpy() waits for the GPU
assert y.numpy().shape == (4, 128)


@cw.compile
def block(x):
    return cw.linear(x, w, activation="relu") * 2


first, second = block(x), block(-x)  # the second call leaves `first` as it is
assert not np.array_equal(first, second)


print(cw.explain(cw.linear, x, w, precision="fast"))
with cw.profile() as times:
    cw.linear(x, w)
print(times)


cache, rope = cw.nn.KVCache(kv_heads=2, head_size=64, context=128), cw.nn.Rope(64)
q, k, v = (rng.standard_normal((5, heads, 64)) for heads in (8, 2, 2))
out = cw.nn.attention(cache, q, k, v, rope=rope)
cache.advance(5)
assert (out.shape, cache.length) == ((5, 8, 64), 5)
