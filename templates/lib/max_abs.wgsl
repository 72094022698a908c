{# The largest magnitude of four floats, as bits: `max` on floats would swallow a NaN. #}
fn max_abs_bits(values: vec4<f32>) -> u32 {
    let bits = bitcast<vec4<u32>>(values) & vec4(0x7fffffffu);
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}
