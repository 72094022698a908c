{# Attention of one token at a time, which reads the cache at the speed of memory. A workgroup takes `rows` query
   heads that share a KV head, and walks the keys in tiles. With `split`, p.splits workgroups take turns at them.

   Four threads score a key together, `unroll` keys each. Then groups of threads that span a head add up their
   share of the values, each group with an online softmax of its own, and at the end the groups are merged.

   With `preparation`, it also does the work of append.wgsl. The token then meets its own key in shared memory,
   so that no workgroup reads what another writes.

   Parameters: form, split, rows, width (the threads), unroll, preparation, ahead (load a tile early, which takes
   twice the registers). #}
{% extends "lib/kernel.wgsl" %}
{% set heads, layout, access = form.heads, form.layout, "read_write" if preparation else "read" %}
{% set keys, lanes, groups = kernel.keys, kernel.lanes, kernel.groups %}
{% set turns, each, batch = heads.pitch // 32, keys // groups, kernel.batch %}

{% macro load_keys(declare, first, start=0) %}
{% for u in range(unroll) %}
    {% if not start %}
    let key_start{{ u }} = key_row(slot_of(token.table, min({{ first }} + thread / 4u + {{ u * width // 4 }}u, last)), kv_head);
    {% endif %}
    {% for j in range(turns)[start:start + batch] %}
    {{ declare }}key{{ u }}_{{ j }} = fetch(key_start{{ u }}, min(thread % 4u + {{ 4 * j }}u, OCTETS - 1u));
    {% endfor %}
{% endfor %}
{% endmacro %}

{% macro load_values(declare, first, start=0) %}
{% for i in range(each)[start:start + batch] %}
    {{ declare }}value{{ i }} = fetch(key_row(slot_of(token.table, min({{ first }} + own + {{ i * groups }}u, last)), kv_head) + ROW, octet);
{% endfor %}
{% endmacro %}

{% block declarations %}
{% include "attention/batch.wgsl" %}
{% include "attention/cache.wgsl" %}
{% include "attention/mask.wgsl" %}
{% include "attention/output.wgsl" %}
{% if preparation %}
{% include "attention/new_token.wgsl" %}
var<workgroup> own_scores: array<f32, {{ 4 * rows }}>;
{% else %}
var<storage, read> queries: array<vec4<f32>>;
var<workgroup> query_tile: array<vec4<f32>, {{ rows * heads.pitch // 4 }}>;

fn head_octet(row: u32, octet: u32) -> Octet {
    let at = row * {{ heads.pitch // 4 }}u + 2u * octet;
    return Octet(query_tile[at], query_tile[at + 1u]);
}
{% endif %}
var<workgroup> quarters: array<f32, {{ 4 * rows * keys }}>;
var<workgroup> group_sums: array<vec4<f32>, {{ 2 * rows * width }}>;
var<workgroup> group_stats: array<vec2<f32>, {{ rows * groups }}>;

fn score_of(row: u32, key: u32) -> f32 {
    let at = 4u * (row * {{ keys }}u + key);
    return (quarters[at] + quarters[at + 1u]) + (quarters[at + 2u] + quarters[at + 3u]);
}

// Merges the groups' results for one quad of a row, and stores them.
fn merge(token: u32, head: u32, part: u32, row: u32, quad: u32) {
{% if preparation %}
    let own = (own_scores[4u * row] + own_scores[4u * row + 1u]) + (own_scores[4u * row + 2u] + own_scores[4u * row + 3u]);
    let first = select(MASKED, own, part == 0u);
{% else %}
    let first = MASKED;
{% endif %}
    var largest = first;
    for (var i = 0u; i < {{ groups }}u; i++) { largest = max(largest, group_stats[row * {{ groups }}u + i].x); }
    var total = weight_of(first, largest);
{% if preparation %}
    let value = cached_octet(VALUE, quad / 2u);
    var sums = select(value.lo, value.hi, quad % 2u == 1u) * total;
{% else %}
    var sums = vec4(0.0);
{% endif %}
    for (var i = 0u; i < {{ groups }}u; i++) {
        let fade = exp2(group_stats[row * {{ groups }}u + i].x - largest);
        total += fade * group_stats[row * {{ groups }}u + i].y;
        sums += fade * group_sums[row * {{ 2 * width }}u + i * {{ 2 * lanes }}u + quad];
    }
    store_quad(token, head, part, quad, sums, vec2(largest, total));
}
{% endblock %}

{% block main %}
    let row0 = group % p.row_tiles * {{ rows }}u;
    let kv_head = group / p.row_tiles % p.kv_heads;
    let part = group / p.row_tiles / p.kv_heads % p.splits;
    let token = token_at(group / p.row_tiles / p.kv_heads / p.splits);
    if token.count == 0u { return; }
    let own = thread / {{ lanes }}u;
    let octet = min(thread % {{ lanes }}u, OCTETS - 1u);

    var span = vec2(0xffffffffu, 0u);
{% for r in range(rows) %}
    var row{{ r }}_rule = row_of(token.table, kv_head * p.ratio + min(row0 + {{ r }}u, p.ratio - 1u), token.position, token.first);
    {% if preparation %}
    row{{ r }}_rule.end -= 1u;
    {% endif %}
    span = vec2(min(span.x, row{{ r }}_rule.first), max(span.y, row{{ r }}_rule.end));
{% endfor %}
    let last = max(span.y, span.x + 1u) - 1u;
    var next = span.x + part * {{ keys }}u;
{% if ahead %}
{{ load_keys("var ", "next") }}
{{ load_values("var ", "next") }}
{% endif %}
{% if preparation %}
    ready_token(thread, token, kv_head, row0);
    if part == 0u && row0 == 0u { store_token(thread, key_row(slot_of(token.table, token.position), kv_head)); }
    if thread < {{ 4 * rows }}u {
        var sum = 0.0;
        for (var i = thread % 4u; i < OCTETS; i += 4u) { sum = dot8(head_octet(thread / 4u, i), cached_octet(KEY, i), sum); }
        own_scores[thread] = sum;
    }
{% else %}
    for (var i = thread; i < {{ rows * heads.pitch // 4 }}u; i += {{ width }}u) {
        let head = kv_head * p.ratio + min(row0 + i / {{ heads.pitch // 4 }}u, p.ratio - 1u);
        let quad = i % {{ heads.pitch // 4 }}u;
        query_tile[i] = select(vec4(0.0), queries[(token.first * p.heads + head) * QUADS + min(quad, QUADS - 1u)], quad < QUADS);
    }
{% endif %}

{% for r in range(rows) %}
    var stats{{ r }} = vec2(MASKED, 0.0);
    var sums{{ r }} = Octet();
{% endfor %}
    while next < span.y {
        let key0 = next;
        next += p.splits * {{ keys }}u;
        workgroupBarrier();
{% if not ahead %}
{{ load_keys("let ", "key0") | indent(4, true) }}
{% endif %}
{% for r in range(rows) %}
    {% for u in range(unroll) %}
        var quarter{{ r }}_{{ u }} = 0.0;
    {% endfor %}
{% endfor %}
{% for j in range(turns) %}
    {% if j and j % batch == 0 %}
{{ load_keys("let ", "key0", j) | indent(4, true) }}
    {% endif %}
    {% for r in range(rows) %}
        let query{{ r }}_{{ j }} = head_octet({{ r }}u, thread % 4u + {{ 4 * j }}u);
        {% for u in range(unroll) %}
        quarter{{ r }}_{{ u }} = dot8(query{{ r }}_{{ j }}, floats(key{{ u }}_{{ j }}), quarter{{ r }}_{{ u }});
        {% endfor %}
    {% endfor %}
{% endfor %}
{% for r in range(rows) %}
    {% for u in range(unroll) %}
        quarters[{{ 4 * r * keys + u * width }}u + thread] = quarter{{ r }}_{{ u }};
    {% endfor %}
{% endfor %}
{% if ahead %}
        if next < span.y {
{{ load_keys("", "next") | indent(8, true) }}
        }
{% endif %}
        workgroupBarrier();
{% if not ahead %}
{{ load_values("let ", "key0") | indent(4, true) }}
{% endif %}
{% for r in range(rows) %}
        {
            var largest = stats{{ r }}.x;
    {% for i in range(each) %}
            let score{{ i }} = masked(score_of({{ r }}u, own + {{ i * groups }}u), row{{ r }}_rule, key0 + own + {{ i * groups }}u);
            largest = max(largest, score{{ i }});
    {% endfor %}
            let fade = exp2(stats{{ r }}.x - largest);
            stats{{ r }} = vec2(largest, stats{{ r }}.y * fade);
            sums{{ r }} = scaled(sums{{ r }}, fade);
    {% for i in range(each) %}
        {% if i and i % batch == 0 %}
{{ load_values("let ", "key0", i) | indent(8, true) }}
        {% endif %}
            let weight{{ i }} = weight_of(score{{ i }}, largest);
            stats{{ r }}.y += weight{{ i }};
            sums{{ r }} = plus_scaled(sums{{ r }}, floats(value{{ i }}), weight{{ i }});
    {% endfor %}
        }
{% endfor %}
{% if ahead %}
        if next < span.y {
{{ load_values("", "next") | indent(8, true) }}
        }
{% endif %}
    }

{% for r in range(rows) %}
    group_sums[{{ 2 * r * width }}u + 2u * thread] = sums{{ r }}.lo;
    group_sums[{{ 2 * r * width }}u + 2u * thread + 1u] = sums{{ r }}.hi;
    if thread % {{ lanes }}u == 0u { group_stats[{{ r * groups }}u + own] = stats{{ r }}; }
{% endfor %}
    workgroupBarrier();
    for (var i = thread; i < min({{ rows }}u, p.ratio - row0) * QUADS; i += {{ width }}u) {
        merge(token.first, kv_head * p.ratio + row0 + i / QUADS, part, i / QUADS, i % QUADS);
    }
{% endblock %}
