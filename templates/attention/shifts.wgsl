{# The exponents that move the largest key and the largest value of a head near the top of f16's range. #}
var<storage, read> ranges: array<vec2<u32>>;

fn power_of_two(exponent: i32) -> f32 { return bitcast<f32>(u32(exponent + 127) << 23u); }

fn shifts(sequence: u32, kv_head: u32) -> vec2<i32> {
    return min(141 - vec2<i32>(ranges[sequence * p.kv_heads + kv_head] >> vec2(23u)), vec2(126));
}
