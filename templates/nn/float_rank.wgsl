// An integer in the order of the floats, with both zeros alike and NaN above all.
fn rank(bits: u32) -> u32 {
    let size = bits & 0x7fffffffu;
    return select(select(0x80000000u + size, 0x80000000u - size, bits != size), 0xffffffffu, size > 0x7f800000u);
}
