import numpy as np
import cera_wgpu as cw

leaky_relu = cw.Kernel(
    """
    var<storage, read> x: array<f32>;
    var<storage, read_write> y: array<f32>;

    @compute @workgroup_size({{ threads }})
    fn main(@builtin(global_invocation_id) id: vec3<u32>) {
        if id.x < p.x_size {
            y[id.x] = max(x[id.x], p.slope * x[id.x]);
        }
    }
    """,
    constants={"threads": 64},
)

x = cw.array(np.linspace(-1, 1, 1000))
y = leaky_relu(x, shape=x.shape, grid=-(-1000 // 64), parameters={"slope": 0.1})
assert np.allclose(y.numpy()[[0, -1]], [-0.1, 1])


first_values = cw.Kernel(
    """
    {% from "lib/readers.wgsl" import readers %}
    {{ readers(32, w=dtypes[0]) }}
    var<storage, read_write> out: array<f32>;

    @compute @workgroup_size(32)
    fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
        start_readers(thread);
        if id.x < p.w_rows {
            out[id.x] = w_run(id.x, 0u)[0].x;
        }
    }
    """
)

for dtype in "f16", "q4_0", "q6_k":
    w = cw.quantize(np.random.default_rng(0).standard_normal((50, 256)), dtype)
    assert np.allclose(first_values(w, shape=50, grid=2), w.numpy()[:, 0])
