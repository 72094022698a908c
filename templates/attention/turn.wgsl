{# RoPE's rotation of one pair among the first `rotary` elements of a head. A GPU's `sin` is far off at large
   angles, so the host gives the cosine and the sine for each value of each of a position's three bytes, and
   their rotations are chained. With `offsets`, a position's fourth byte chooses among several such tables. #}
var<storage, read> turns: array<vec2<f32>>;

const ROTATED_PAIRS = {{ rotary // 2 }}u;

fn times(a: vec2<f32>, b: vec2<f32>) -> vec2<f32> { return vec2(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x); }

fn turned(values: vec2<f32>, pair: u32, position: u32) -> vec2<f32> {
{% if offsets | default(false) %}
    let bytes = ((vec3(position) >> vec3(0u, 8u, 16u)) & vec3(255u)) + (position >> 24u) * 768u;
{% else %}
    let bytes = (vec3(position) >> vec3(0u, 8u, 16u)) & vec3(255u);
{% endif %}
    let at = (bytes + vec3(0u, 256u, 512u)) * ROTATED_PAIRS + min(pair, ROTATED_PAIRS - 1u);
    let turn = times(turns[at.x], times(turns[at.y], turns[at.z]));
    return select(values, times(values, turn), pair < ROTATED_PAIRS);
}

fn places(pair: u32) -> vec2<u32> {
    let adjacent = vec2(2u * pair, 2u * pair + 1u);
{% if pairing == "adjacent" %}
    return adjacent;
{% else %}
    return select(adjacent, vec2(pair, pair + ROTATED_PAIRS), pair < ROTATED_PAIRS);
{% endif %}
}
