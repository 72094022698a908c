{# The bits of the largest finite magnitude among each head's keys, and among its values. `ranges` starts as
   zeros. A workgroup takes some tokens of one head. Parameters: k, v (their formats). #}
{% extends "lib/kernel.wgsl" %}
{% import "attention/strided.wgsl" as strided %}

{% block declarations %}
{{ strided.reader("k", k) }}
{{ strided.reader("v", v) }}
var<storage, read_write> ranges: array<atomic<u32>>;
var<workgroup> found: array<vec2<u32>, {{ kernel.threads }}>;

fn largest_finite(values: vec4<f32>) -> u32 {
    let sizes = bitcast<vec4<u32>>(values) & vec4(0x7fffffffu);
    let bits = select(sizes, vec4(0u), sizes >= vec4(0x7f800000u));
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}
{% endblock %}

{% block main %}
    let index = group / p.parts;
    var largest = vec2(0u);
    for (var i = thread; i < {{ kernel.tokens }}u * p.quads; i += {{ kernel.threads }}u) {
        let at = vec3(index / p.kv_heads, index % p.kv_heads, min(group % p.parts * {{ kernel.tokens }}u + i / p.quads, p.context - 1u));
        largest = max(largest, vec2(largest_finite(k_quad(at, i % p.quads)), largest_finite(v_quad(at, i % p.quads))));
    }
    found[thread] = largest;
    workgroupBarrier();
    if thread < 2u {
        var bits = 0u;
        for (var i = 0u; i < {{ kernel.threads }}u; i++) { bits = max(bits, found[i][thread]); }
        atomicMax(&ranges[2u * index + thread], bits);
    }
{% endblock %}
