{# RoPE's rotation of one pair. A GPU's `sin` is far off at large angles, so the host gives the cosine and the
   sine for each value of each of a position's three bytes, and their rotations are chained. #}
var<storage, read> turns: array<vec2<f32>>;

fn times(a: vec2<f32>, b: vec2<f32>) -> vec2<f32> { return vec2(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x); }

fn turned(values: vec2<f32>, pair: u32, position: u32) -> vec2<f32> {
    let at = (((vec3(position) >> vec3(0u, 8u, 16u)) & vec3(255u)) + vec3(0u, 256u, 512u)) * {{ head_size // 2 }}u + pair;
    return times(values, times(turns[at.x], times(turns[at.y], turns[at.z])));
}

fn places(pair: u32) -> vec2<u32> {
    return {{ "vec2(2u * pair, 2u * pair + 1u)" if pairing == "adjacent" else "vec2(pair, pair + %du)" % (head_size // 2) }};
}
