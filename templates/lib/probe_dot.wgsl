// Writes 1 for each thread where WGSL has packed dot products of signed bytes.
var<storage, read_write> out: array<u32>;

@compute @workgroup_size(64)
fn main(@builtin(local_invocation_index) thread: u32) {
    out[thread] = u32(dot4I8Packed(0x80ff0200u + thread, 0x7f030405u) == 5 * i32(thread) - 16251);
}
