{# Readies new tokens for attention: normalizes and rotates the heads of q and k, writes k and v to the cache,
   and q, scaled and padded like a key, to `queries`. A workgroup takes one head of one token.
   Parameters: heads (their size and type), pairing (none without RoPE), norm. #}
{% extends "lib/kernel.wgsl" %}
{% set head_size, access = heads.size, "read_write" %}

{% block declarations %}
{% for name in "qkv" %}
var<storage, read> {{ name }}: array<f32>;
{% endfor %}
{% if norm %}
var<storage, read> gains: array<f32>;
{% endif %}
{% if pairing %}
{% include "nn/turn.wgsl" %}
{% endif %}
{% include "nn/cache.wgsl" %}
var<storage, read_write> queries: array<vec4<f32>>;
var<workgroup> values: array<f32, {{ heads.padded }}>;

fn quad(i: u32) -> vec4<f32> { return vec4(values[4u * i], values[4u * i + 1u], values[4u * i + 2u], values[4u * i + 3u]); }
{% endblock %}

{% block main %}
    let token = group / (p.heads + 2u * p.kv_heads);
    let index = group % (p.heads + 2u * p.kv_heads);
    let is_query = index < p.heads;
    let is_value = index >= p.heads + p.kv_heads;
    let head = select((index - p.heads) % p.kv_heads, index, is_query);
    let at = min(position[0] + token, p.context - 1u);
    for (var i = thread; i < {{ heads.padded }}u; i += {{ kernel.threads }}u) {
        let element = head * {{ head_size }}u + min(i, {{ head_size - 1 }}u);
        var value: f32;
        if is_query {
            value = q[p.q_base + token * p.q_stride + element];
        } else if is_value {
            value = v[p.v_base + token * p.v_stride + element];
        } else {
            value = k[p.k_base + token * p.k_stride + element];
        }
        values[i] = select(0.0, value, i < {{ head_size }}u);
    }
    workgroupBarrier();
{% if norm %}
    var squares = 0.0;
    for (var i = 0u; i < {{ heads.padded // 4 }}u; i++) { squares += dot(quad(i), quad(i)); }
    let factor = inverseSqrt(squares / {{ head_size }}.0 + bitcast<f32>(p.eps));
    workgroupBarrier();
    for (var i = thread; i < {{ head_size }}u && !is_value; i += {{ kernel.threads }}u) {
        values[i] *= factor * gains[select({{ head_size }}u, 0u, is_query) + i];
    }
    workgroupBarrier();
{% endif %}
{% if pairing %}
    if thread < {{ head_size // 2 }}u && !is_value {
        let pair = places(thread);
        let result = turned(vec2(values[pair.x], values[pair.y]), thread, at);
        values[pair.x] = result.x;
        values[pair.y] = result.y;
    }
    workgroupBarrier();
{% endif %}
    if is_query {
        if thread < {{ heads.padded // 4 }}u {
            queries[(token * p.heads + head) * {{ heads.padded // 4 }}u + thread] = quad(thread) * bitcast<f32>(p.scale);
        }
    } else if thread < {{ heads.vectors }}u {
{% if heads.f16 %}
        let a = quad(2u * thread);
        let b = quad(2u * thread + 1u);
        let vector = vec4(pack2x16float(a.xy), pack2x16float(a.zw), pack2x16float(b.xy), pack2x16float(b.zw));
{% else %}
        let vector = bitcast<vec4<u32>>(quad(thread));
{% endif %}
        cache[select(key_place(head, at, thread), value_place(head, at, thread), is_value)] = vector;
    }
{% endblock %}
