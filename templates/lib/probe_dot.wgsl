// Compiles where WGSL has packed dot products.
@group(0) @binding(0) var<storage, read_write> out: array<i32>;

@compute @workgroup_size(1)
fn main() { out[0] = dot4I8Packed(u32(out[1]), u32(out[2])); }
