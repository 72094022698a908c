
// For a device whose own conversions flush f16 subnormals, which are the multiples of 2^-24 below 2^-14.
fn cera_unpack2x16float(bits: u32) -> vec2<f32> {
    let pair = vec2(bits & 0xffffu, bits >> 16u);
    let size = vec2<f32>(pair & vec2(0x3ffu)) * 0x1p-24f;
    let small = select(size, -size, pair >= vec2(0x8000u));
    return select(unpack2x16float(bits), small, (pair & vec2(0x7c00u)) == vec2(0u));
}

fn cera_pack2x16float(values: vec2<f32>) -> u32 {
    let bits = pack2x16float(values);
    let steps = vec2<u32>(round(min(abs(values), vec2(0x1p-14f)) * 0x1p24f));
    let small = steps | ((bitcast<vec2<u32>>(values) >> vec2(16u)) & vec2(0x8000u));
    let pair = select(vec2(bits & 0xffffu, bits >> 16u), small, abs(values) < vec2(0x1p-14f));
    return pair.x | (pair.y << 16u);
}
