{# Computes again, in f32, the rows of attention that f16 could not hold.

   For matrix units, a head's keys share one scale and its values another. A huge key or value, even a masked one,
   then flushes the others to zero. A thread takes one query, and normally finds that it has nothing to do.
   Parameters: form, q, k, v (the operands). #}
{% extends "lib/kernel.wgsl" %}
{% import "attention/strided.wgsl" as strided %}
{% set quads = range(2 * form.heads.octets) %}

{% block declarations %}
{{ strided.reader("q", q) }}
{{ strided.reader("k", k) }}
{{ strided.reader("v", v) }}
{% include "attention/mask.wgsl" %}
var<storage, read> ranges: array<vec2<u32>>;
var<storage, read_write> out: array<f32>;

fn exponent(value: f32) -> i32 { return i32((bitcast<u32>(value) >> 23u) & 255u) - 127; }

// In f16, a key is off by up to 2^-39 of the largest key, and a weight by 2^-25. These say whether that shows.
fn scores_suffer(query: vec3<u32>, largest_key: f32) -> bool {
    var sizes = vec4(0.0);
{% for i in quads %}
    sizes = max(sizes, abs(q_quad(query, {{ i }}u)));
{% endfor %}
    let largest = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)) * bitcast<f32>(p.scale);
    return exponent(largest) + exponent(largest_key) > 20;
}

fn output_suffers(start: u32, largest_value: f32) -> bool {
    for (var i = 0u; i < p.out_size; i++) {
        if exponent(out[start + i]) > exponent(largest_value) - 16 { return false; }
    }
    return true;
}
{% endblock %}

{% block main %}
    let index = group * {{ kernel.threads }}u + thread;
    if index >= p.count { return; }
    let query = vec3(index / p.length / p.heads, index / p.length % p.heads, index % p.length);
    let kv_head = query.y / p.ratio;
    let largest = bitcast<vec2<f32>>(ranges[query.x * p.kv_heads + kv_head]);
    let start = p.out_base + query.x * p.out_stride0 + query.y * p.out_stride1 + query.z * p.out_stride2;
    if !scores_suffer(query, largest.x) && !output_suffers(start, largest.y) { return; }

    let row = row_of(query.x, query.y, query.z, 0u);
    var highest = MASKED;
    var total = 0.0;
{% for i in quads %}
    var sums{{ i }} = vec4(0.0);
{% endfor %}
    for (var key = row.first; key < row.end; key++) {
        let at = vec3(query.x, kv_head, key);
        var product = 0.0;
{% for i in quads %}
        product += dot(q_quad(query, {{ i }}u) * bitcast<f32>(p.scale), k_quad(at, {{ i }}u));
{% endfor %}
        let score = masked(product, row, key);
        if score == MASKED { continue; }
        let fade = exp2(min(highest - score, 0.0));
        highest = max(highest, score);
        let weight = exp2(score - highest);
        total = total * fade + weight;
{% for i in quads %}
        sums{{ i }} = sums{{ i }} * fade + v_quad(at, {{ i }}u) * weight;
{% endfor %}
    }
    let factor = select(1.0 / total, 0.0, total == 0.0);
{% for i in quads %}
    {% for j in range(4) %}
    if {{ 4 * i + j }}u < p.out_size { out[start + {{ 4 * i + j }}u] = sums{{ i }}[{{ j }}] * factor; }
    {% endfor %}
{% endfor %}
{% endblock %}
