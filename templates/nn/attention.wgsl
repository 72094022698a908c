{# Causal attention with an online softmax. A row is a query head of a token; a workgroup takes `rows` of those
   that share a KV head, and walks the cache in tiles of `keys`. With `split`, p.splits workgroups take turns
   at the tiles, and combine.wgsl merges their results.

   In a tile, a thread first scores some keys for some rows, then exponentiates part of a row, and then adds
   up one vector of the values for some rows. What is masked is left out, never multiplied by zero.

   With `staged`, the keys and then the values of a tile pass through workgroup memory, loaded a tile ahead.

   Parameters: heads (their size and type), rows, keys, unroll, staged, split. #}
{% extends "lib/kernel.wgsl" %}
{% set access, quads, pitch = "read", heads.padded // 4, keys + 4 %}
{% set halves = range(2 if heads.f16 else 1) %}
{% set scored, summed = kernel.rows_scored, kernel.rows_summed %}
{% set key_turns = range(0, keys, 32) %}

{% set loads = range(0, keys * heads.vectors, kernel.threads) if staged else () %}

{% macro read(kind, i) %}{{ "tile[%s]" % i if staged else "%s_vector(head, key0, last, %s)" % (kind, i) }}{% endmacro %}

{% macro stash(kind) %}
{% for i in loads %}
        if thread < {{ keys * heads.vectors - i }}u { tile[thread + {{ i }}u] = {{ kind }}_ahead{{ i }}; }
{% endfor %}
{% if staged %}
        if key0 + p.splits * {{ keys }}u <= last {
    {% for i in loads %}
            {{ kind }}_ahead{{ i }} = {{ kind }}_vector(head, key0 + p.splits * {{ keys }}u, last, thread + {{ i }}u);
    {% endfor %}
        }
{% endif %}
{% endmacro %}

{% block declarations %}
{% include "nn/cache.wgsl" %}
var<storage, read> queries: array<vec4<f32>>;
{% if split %}
var<storage, read_write> partials: array<vec4<f32>>;
{% else %}
var<storage, read_write> out: array<f32>;
{% endif %}
var<workgroup> query_tile: array<vec4<f32>, {{ rows * quads }}>;
var<workgroup> scores: array<f32, {{ rows * pitch }}>;
var<workgroup> peaks: array<f32, {{ rows }}>;
{% if staged %}
var<workgroup> tile: array<vec4<u32>, {{ keys * heads.vectors }}>;
{% endif %}

const MASKED = -3e38;

fn floats(vector: vec4<u32>, half: u32) -> vec4<f32> {
{% if heads.f16 %}
    let words = select(vector.xy, vector.zw, half == 1u);
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
{% else %}
    return bitcast<vec4<f32>>(vector);
{% endif %}
}

// Vector i of the tile that starts at key0, in the cache's order. Positions past `last` repeat it.
fn key_vector(head: u32, key0: u32, last: u32, i: u32) -> vec4<u32> {
    return cache[key_place(head, min(key0 + i % {{ keys }}u, last), min(i / {{ keys }}u, {{ heads.vectors - 1 }}u))];
}

fn value_vector(head: u32, key0: u32, last: u32, i: u32) -> vec4<u32> {
    return cache[value_place(head, min(key0 + i / {{ heads.vectors }}u, last), i % {{ heads.vectors }}u)];
}

// The last position that a row sees. Rows past the end repeat the last one.
fn limit(row: u32) -> u32 { return min(position[0] + min(row, p.rows - 1u) / p.ratio, p.context - 1u); }

fn query_index(head: u32, row: u32) -> u32 { return (row / p.ratio * p.kv_heads + head) * p.ratio + row % p.ratio; }
{% endblock %}

{% block main %}
    let head = group % p.kv_heads;
    let part = group / p.kv_heads % p.splits;
    // The last rows have the most to do, so they start first.
    let row0 = ((p.rows - 1u) / {{ rows }}u - group / p.kv_heads / p.splits) * {{ rows }}u;
    let last = limit(row0 + {{ rows - 1 }}u);
    let unmasked = limit(row0);
    if part * {{ keys }}u > last { return; }
{% for kind in ("key", "value") %}{% for i in loads %}
    var {{ kind }}_ahead{{ i }} = {{ kind }}_vector(head, part * {{ keys }}u, last, thread + {{ i }}u);
{% endfor %}{% endfor %}
    for (var i = thread; i < {{ rows * quads }}u; i += {{ kernel.threads }}u) {
        query_tile[i] = queries[query_index(head, min(row0 + i / {{ quads }}u, p.rows - 1u)) * {{ quads }}u + i % {{ quads }}u];
    }

    let scoring = thread / 32u * {{ scored }}u;
    let softening = thread / {{ kernel.sharers }}u;
    let summing = thread / {{ heads.vectors }}u * {{ summed }}u;
    let vector = thread % {{ heads.vectors }}u;
    var peak = MASKED;
{% for r in range(scored) %}
    let scored_limit{{ r }} = limit(row0 + scoring + {{ r }}u);
{% endfor %}
{% for r in range(summed) %}
    let limit{{ r }} = limit(row0 + summing + {{ r }}u);
    var peak{{ r }} = MASKED;
    var total{{ r }} = 0.0;
   {% for h in halves %} var sum{{ r }}_{{ h }} = vec4(0.0);{% endfor %}

{% endfor %}

    for (var key0 = part * {{ keys }}u; key0 <= last; key0 += p.splits * {{ keys }}u) {
        workgroupBarrier();
{% if staged %}
{{ stash("key") }}
        workgroupBarrier();
{% endif %}
        if scoring < {{ rows }}u {
{% for c in key_turns %}
            let at{{ c }} = key0 + thread % 32u + {{ c }}u;
           {% for r in range(scored) %} var score{{ r }}_{{ c }} = 0.0;{% endfor %}

{% endfor %}
            for (var i = 0u; i < {{ heads.vectors }}u; i += {{ kernel.vector_unroll }}u) {
{% for u in range(kernel.vector_unroll) %}{% for c in key_turns %}
                let raw{{ u }}_{{ c }} = {{ read("key", "(i + %du) * %du + thread %% 32u + %du" % (u, keys, c)) }};
{% endfor %}{% endfor %}
{% for u in range(kernel.vector_unroll) %}{% for h in halves %}
                {
    {% for c in key_turns %}
                    let k{{ c }} = floats(raw{{ u }}_{{ c }}, {{ h }}u);
    {% endfor %}
    {% for r in range(scored) %}
                    let q{{ r }} = query_tile[(scoring + {{ r }}u) * {{ quads }}u + (i + {{ u }}u) * {{ halves | length }}u + {{ h }}u];
        {% for c in key_turns %}
                    score{{ r }}_{{ c }} = fma(q{{ r }}.w, k{{ c }}.w, fma(q{{ r }}.z, k{{ c }}.z, fma(q{{ r }}.y, k{{ c }}.y, fma(q{{ r }}.x, k{{ c }}.x, score{{ r }}_{{ c }}))));
        {% endfor %}
    {% endfor %}
                }
{% endfor %}{% endfor %}
            }
{% for r in range(scored) %}{% for c in key_turns %}
            scores[(scoring + {{ r }}u) * {{ pitch }}u + at{{ c }} - key0] = select(MASKED, score{{ r }}_{{ c }}, at{{ c }} <= scored_limit{{ r }});
{% endfor %}{% endfor %}
        }
        workgroupBarrier();
{{ stash("value") }}
        if softening < {{ rows }}u {
            for (var i = 0u; i < {{ keys }}u; i++) { peak = max(peak, scores[softening * {{ pitch }}u + i]); }
            if thread % {{ kernel.sharers }}u == 0u { peaks[softening] = peak; }
        }
        workgroupBarrier();
        if softening < {{ rows }}u {
            for (var i = thread % {{ kernel.sharers }}u; i < {{ keys }}u; i += {{ kernel.sharers }}u) {
                scores[softening * {{ pitch }}u + i] = exp(scores[softening * {{ pitch }}u + i] - peak);
            }
        }
        workgroupBarrier();
        if summing < {{ rows }}u {
{% for r in range(summed) %}
            let fade{{ r }} = exp(peak{{ r }} - peaks[summing + {{ r }}u]);
            peak{{ r }} = peaks[summing + {{ r }}u];
            total{{ r }} *= fade{{ r }};
           {% for h in halves %} sum{{ r }}_{{ h }} *= fade{{ r }};{% endfor %}

{% endfor %}
{% for edge in (false, true) %}
            {{ "} else {" if edge else "if key0 + %du <= unmasked {" % (keys - 1) }}
                for (var i = 0u; i < {{ keys }}u{{ " && key0 + i <= last" if edge }}; i += {{ unroll }}u) {
    {% for u in range(unroll) %}
                    let raw{{ u }} = {{ read("value", "(i + %du) * %du + vector" % (u, heads.vectors)) }};
    {% endfor %}
    {% for u in range(unroll) %}{% for r in range(summed) %}
                    {
                        let seen = {{ "select(vec4(0u), raw%d, key0 + i + %du <= limit%d)" % (u, u, r) if edge else "raw%d" % u }};
                        let weight = scores[(summing + {{ r }}u) * {{ pitch }}u + i + {{ u }}u];
                        total{{ r }} += weight;
        {% for h in halves %}
                        sum{{ r }}_{{ h }} = fma(vec4(weight), floats(seen, {{ h }}u), sum{{ r }}_{{ h }});
        {% endfor %}
                    }
    {% endfor %}{% endfor %}
                }
{% endfor %}
            }
        }
    }

{% for r in range(summed) %}
    if summing < {{ rows }}u && row0 + summing + {{ r }}u < p.rows {
        let index = query_index(head, row0 + summing + {{ r }}u);
    {% if split %}
        let start = (index * p.splits + part) * {{ quads + 1 }}u;
        if vector == 0u { partials[start + {{ quads }}u] = vec4(peak{{ r }}, total{{ r }}, 0.0, 0.0); }
    {% endif %}
    {% for h in halves %}
        let quad{{ h }} = {{ halves | length }}u * vector + {{ h }}u;
        {% if split %}
        partials[start + quad{{ h }}] = sum{{ r }}_{{ h }};
        {% else %}{% for c in "xyzw" %}
        if 4u * quad{{ h }} + {{ loop.index0 }}u < {{ heads.size }}u { out[index * {{ heads.size }}u + 4u * quad{{ h }} + {{ loop.index0 }}u] = sum{{ r }}_{{ h }}.{{ c }} / total{{ r }}; }
        {% endfor %}{% endif %}
    {% endfor %}
    }
{% endfor %}
{% endblock %}
