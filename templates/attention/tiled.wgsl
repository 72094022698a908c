{# Attention of many tokens in f32, with an online softmax. The keys and then the values of a tile pass through
   shared memory. A thread first scores some keys for some rows, then exponentiates part of a row, and then adds
   up one octet of the values for some rows. Parameters: rows, keys, unroll, ahead (load a tile early). #}
{% extends "attention/chunked.wgsl" %}
{% set loads = range(0, keys * form.heads.octets, kernel.threads) %}
{% set scored, summed, sharers = kernel.rows_scored, kernel.rows_summed, kernel.threads // kernel.rows %}
{% set columns, pitch = range(0, keys, 32), keys + 4 %}

{% macro stage_tile(name, offset) %}
{% if ahead %}
    {% for i in loads %}
        stage(thread + {{ i }}u, next_{{ name }}{{ i }});
    {% endfor %}
        if key0 + stride < span.y {
    {% for i in loads %}
            next_{{ name }}{{ i }} = load(tile, key0 + stride, last, {{ offset }}, thread + {{ i }}u);
    {% endfor %}
        }
{% else %}
        for (var i = thread; i < {{ keys }}u * OCTETS; i += {{ kernel.threads }}u) { stage(i, load(tile, key0, last, {{ offset }}, i)); }
{% endif %}
{% endmacro %}

{% block helpers %}
var<workgroup> query_tile: array<vec4<f32>, {{ rows * 2 * form.heads.octets }}>;
var<workgroup> staged: array<Stored, {{ keys * (form.heads.octets + 1) }}>;
var<workgroup> scores: array<f32, {{ rows * pitch }}>;
var<workgroup> rules: array<Row, {{ rows }}>;
var<workgroup> shares: array<f32, {{ kernel.threads }}>;
var<workgroup> row_values: array<f32, {{ rows }}>;

// Octet i of a tile's keys, or with an `offset` of ROW, of its values.
fn load(tile: Tile, key0: u32, last: u32, offset: u32, i: u32) -> Stored {
    return fetch(key_start(tile, key0 + i / OCTETS, last) + offset, i % OCTETS);
}

fn stage(i: u32, octet: Stored) {
    if i < {{ keys }}u * OCTETS { staged[i + i / OCTETS] = octet; }
}
{% endblock %}

{% block walk %}
{% for i in loads if ahead %}
    var next_key{{ i }} = load(tile, key0, last, 0u, thread + {{ i }}u);
    var next_value{{ i }} = load(tile, key0, last, ROW, thread + {{ i }}u);
{% endfor %}
    for (var i = thread; i < {{ rows }}u * QUADS; i += {{ kernel.threads }}u) {
        query_tile[i] = queries[query_start(tile, i / QUADS) + i % QUADS];
    }
    if thread < {{ rows }}u { rules[thread] = rule_of(tile, thread); }

    let scoring = thread / 32u * {{ scored }}u;
    let softening = thread / {{ sharers }}u;
    let summing = min(thread / OCTETS * {{ summed }}u, {{ rows - summed }}u);
    let octet = thread % OCTETS;
    var stats = vec2(MASKED, 0.0);
{% for r in range(summed) %}
    var sums{{ r }} = Octet();
{% endfor %}

    for (; key0 < span.y; key0 += stride) {
        workgroupBarrier();
{{ stage_tile("key", "0u") }}
        workgroupBarrier();
{% for r in range(scored) %}
    {% for c in columns %}
        var score{{ r }}_{{ c }} = 0.0;
    {% endfor %}
{% endfor %}
        for (var i = 0u; i < OCTETS; i += {{ kernel.octet_unroll }}u) {
{% for u in range(kernel.octet_unroll) %}
    {% for c in columns %}
            let k{{ u }}_{{ c }} = floats(staged[(thread % 32u + {{ c }}u) * (OCTETS + 1u) + i + {{ u }}u]);
    {% endfor %}
    {% for r in range(scored) %}
            let at{{ u }}_{{ r }} = (scoring + {{ r }}u) * QUADS + 2u * (i + {{ u }}u);
            let q{{ u }}_{{ r }} = Octet(query_tile[at{{ u }}_{{ r }}], query_tile[at{{ u }}_{{ r }} + 1u]);
        {% for c in columns %}
            score{{ r }}_{{ c }} = dot8(q{{ u }}_{{ r }}, k{{ u }}_{{ c }}, score{{ r }}_{{ c }});
        {% endfor %}
    {% endfor %}
{% endfor %}
        }
{% for r in range(scored) %}
    {% for c in columns %}
        scores[(scoring + {{ r }}u) * {{ pitch }}u + thread % 32u + {{ c }}u] =
            masked(score{{ r }}_{{ c }}, rules[scoring + {{ r }}u], key0 + thread % 32u + {{ c }}u);
    {% endfor %}
{% endfor %}
        workgroupBarrier();
{{ stage_tile("value", "ROW") }}
        let start = softening * {{ pitch }}u + thread % {{ sharers }}u;
        var largest = stats.x;
        for (var i = 0u; i < {{ keys }}u; i += {{ sharers }}u) { largest = max(largest, scores[start + i]); }
        shares[thread] = largest;
        workgroupBarrier();
        for (var i = 0u; i < {{ sharers }}u; i++) { largest = max(largest, shares[softening * {{ sharers }}u + i]); }
        let fade = exp2(stats.x - largest);
        if thread % {{ sharers }}u == 0u { row_values[softening] = fade; }
        stats = vec2(largest, stats.y * fade);
        for (var i = 0u; i < {{ keys }}u; i += {{ sharers }}u) {
            let weight = weight_of(scores[start + i], largest);
            scores[start + i] = weight;
            stats.y += weight;
        }
        workgroupBarrier();
{% for r in range(summed) %}
        sums{{ r }} = scaled(sums{{ r }}, row_values[summing + {{ r }}u]);
{% endfor %}
        for (var i = 0u; i < {{ keys }}u; i += {{ unroll }}u) {
{% for u in range(unroll) %}
            let v{{ u }} = floats(staged[(i + {{ u }}u) * (OCTETS + 1u) + octet]);
    {% for r in range(summed) %}
            sums{{ r }} = plus_scaled(sums{{ r }}, v{{ u }}, scores[(summing + {{ r }}u) * {{ pitch }}u + i + {{ u }}u]);
    {% endfor %}
{% endfor %}
        }
    }

    workgroupBarrier();
    shares[thread] = stats.y;
    if thread % {{ sharers }}u == 0u { row_values[softening] = stats.x; }
    workgroupBarrier();
    if thread / OCTETS * {{ summed }}u >= {{ rows }}u { return; }
{% for r in range(summed) %}
    stats = vec2(row_values[summing + {{ r }}u], 0.0);
    for (var i = 0u; i < {{ sharers }}u; i++) { stats.y += shares[(summing + {{ r }}u) * {{ sharers }}u + i]; }
    store_row_quad(tile, summing + {{ r }}u, part, 2u * octet, sums{{ r }}.lo, stats);
    store_row_quad(tile, summing + {{ r }}u, part, 2u * octet + 1u, sums{{ r }}.hi, stats);
{% endfor %}
{% endblock %}
