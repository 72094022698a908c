// Writes 1 for each thread where f16 subnormals survive unpacking and packing. WGSL lets both flush them to zero.
var<storage, read_write> out: array<u32>;

@compute @workgroup_size(64)
fn main(@builtin(local_invocation_index) thread: u32) {
    // The buffer starts as zeros, which the compiler cannot know.
    let steps = vec2(1u + thread, 1023u - thread) + out[thread];
    let bits = steps.x | ((steps.y | 0x8000u) << 16u);
    let values = vec2<f32>(steps) * vec2(1.0, -1.0) * 0x1p-24f;
    out[thread] = u32(all(unpack2x16float(bits) == values) && pack2x16float(values) == bits);
}
