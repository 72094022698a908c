{# Copies strided q, k and v into the orders that attention reads: `queries` is (token, head), scaled, and the
   cache is as in cache.wgsl. A thread takes an octet of a query, or of a key and its value.
   Parameters: heads, q, k, v (the operands), shifted (keys and values move into f16's range). #}
{% extends "lib/kernel.wgsl" %}
{% import "attention/strided.wgsl" as strided %}
{% set access = "read_write" %}

{% block declarations %}
{{ strided.reader("q", q) }}
{{ strided.reader("k", k) }}
{{ strided.reader("v", v) }}
{% include "attention/cache.wgsl" %}
var<storage, read_write> queries: array<vec4<f32>>;
{% if shifted %}
{% include "attention/shifts.wgsl" %}
{% endif %}

// What a query, a key and a value are multiplied by.
fn factors(sequence: u32, kv_head: u32) -> vec3<f32> {
{% if shifted %}
    let shift = shifts(sequence, kv_head);
    return vec3(power_of_two(-shift.x), power_of_two(shift.x), power_of_two(shift.y));
{% else %}
    return vec3(1.0);
{% endif %}
}
{% endblock %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    let octet = i % OCTETS;
    if i / OCTETS < p.tokens * p.heads {
        let token = i / OCTETS / p.heads;
        let at = vec3(token / p.length, i / OCTETS % p.heads, token % p.length);
        let factor = factors(at.x, at.y / p.ratio).x;
        queries[2u * i] = q_quad(at, 2u * octet) * bitcast<f32>(p.scale) * factor;
        queries[2u * i + 1u] = q_quad(at, 2u * octet + 1u) * bitcast<f32>(p.scale) * factor;
    } else {
        let row = i / OCTETS - p.tokens * p.heads;
        let slot = row / p.kv_heads;
        let at = vec3(slot / p.context, row % p.kv_heads, slot % p.context);
        let factor = factors(at.x, at.y);
        let key = scaled(Octet(k_quad(at, 2u * octet), k_quad(at, 2u * octet + 1u)), factor.y);
        let value = scaled(Octet(v_quad(at, 2u * octet), v_quad(at, 2u * octet + 1u)), factor.z);
        store_octets(key_row(slot, at.y), octet, key, value);
    }
{% endblock %}
