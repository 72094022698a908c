// An integer in the order of the floats, with both zeros alike and NaN above all.
fn rank(bits: u32) -> u32 {
    return select(select(bits + 0x80000000u, 0u - bits, bits > 0x7fffffffu), 0xffffffffu, bits * 2u > 0xff000000u);
}
