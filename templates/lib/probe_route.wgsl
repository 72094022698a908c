// Needs nothing but a compiler that works.
@compute @workgroup_size(1)
fn main() {}
