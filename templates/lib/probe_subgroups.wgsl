// Writes 1 for each thread whose aligned group of eight threads is an aligned group of eight subgroup lanes.
// Adapters do not report their real subgroup size, and WGSL promises no order of lanes.
var<storage, read_write> out: array<u32>;

@compute @workgroup_size(64)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(subgroup_size) size: u32,
) {
    let first = subgroupShuffle(thread, lane & ~7u);
    out[thread] = u32(size >= 8u && lane % 8u == thread % 8u && first == (thread & ~7u));
}
