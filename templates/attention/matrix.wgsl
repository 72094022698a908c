{# Attention on matrix units, with f32 sums. The subgroups form a grid of groups_m by groups_n. Those of one row of the
   grid keep the same queries in fragments. They share the keys when they score, and the columns of the output when
   they add up values. Keys and values pass through shared memory, loaded a tile ahead.

   A thread cannot read a fragment, so scores go to `score_tile`, where `lanes` threads a row turn them into the
   weights in `weight_tile`. The weights are relative to a reference that moves only when a score exceeds it by
   HEADROOM. Only then does the output pass through `score_tile` to be scaled. Most tiles need neither that nor the
   mask, so the weights are first worked out without them, and again if any thread doubts its own.

   Parameters: groups_m, groups_n, down (fragments of rows a subgroup), keys, units. #}
{% extends "attention/chunked.wgsl" %}
{% set f16 = units.dtype == "f16" %}
{% set packed = 8 if f16 else 4 %}
{% set size, lanes, own = kernel.padded, kernel.lanes, keys // kernel.lanes %}
{% set pitch, score_pitch, weight_pitch = size // packed + 1, kernel.score_pitch, keys // packed + 1 %}
{% set loaders = kernel.loaders %}
{% set key_turns, octet_turns = range(0, keys, kernel.threads // loaders), range(0, size // 8, loaders) %}
{% set rounds, across = range(0, size, keys), groups_n * units.n %}

{# The subgroup's fragments of sums that lie in the `keys` columns from `first` on, and their places. #}
{% macro each_sum(first, width) %}
{% for i in range(down) %}
    {% for n in range(first, [first + keys, width] | min, across) %}
{{ caller(i ~ "_" ~ n, "first_score + %du, " % (i * units.m * score_pitch + (n - first) // 4)) | trim }}
    {% endfor %}
{% endfor %}
{% endmacro %}

{% macro store_sums(name, first, width) %}
{% call(fragment, place) each_sum(first, width) %}
subgroupMatrixStore<row_major>(&score_tile, {{ place }}{{ name }}{{ fragment }}, {{ score_pitch }}u);
{% endcall %}
{% endmacro %}

{% macro score_keys() %}
{% call(fragment, place) each_sum(0, keys) %}
var scores{{ fragment }} = Sums();
{% endcall %}
{% for k in range(0, size, units.k) %}
    {% for n in range(0, keys, across) %}
let k{{ n }}_{{ k }} = subgroupMatrixLoad<Right, col_major>(&key_tile, (first_n + {{ n }}u) * {{ pitch }}u + {{ k // packed }}u, {{ pitch }}u);
        {% for i in range(down) %}
scores{{ i }}_{{ n }} = subgroupMatrixMultiplyAccumulate(q{{ i }}_{{ k }}, k{{ n }}_{{ k }}, scores{{ i }}_{{ n }});
        {% endfor %}
    {% endfor %}
{% endfor %}
{% endmacro %}

{# The position of one of a thread's keys, in the tile that is `ahead` tiles after this one. #}
{% macro position(ahead, key) %}min(key0 + {{ ahead }}u * stride + own_key + {{ key }}u, last){% endmacro %}

{# Loads a thread's share of the "key" or "value" tile that starts where start0 or start1 says. #}
{% macro load(name, ahead, declare="") %}
{% for key in key_turns %}
    {% for octet in octet_turns %}
{{ declare }}next_{{ name }}{{ key }}_{{ octet }} = fetch(start{{ ahead }}_{{ key }}{{ " + ROW" if name == "value" }}, min(own_octet + {{ octet }}u, OCTETS - 1u));
    {% endfor %}
{% endfor %}
{% endmacro %}

{% macro stage(name) %}
{% for key in key_turns %}
    {% for octet in octet_turns %}
stage_{{ name }}(own_key + {{ key }}u, own_octet + {{ octet }}u, next_{{ name }}{{ key }}_{{ octet }});
    {% endfor %}
{% endfor %}
{% endmacro %}

{# Stores a thread's weights, and sets `sum`. `exponent` names those of quad %d. #}
{% macro weigh(exponent) %}
{% for j in range(own // 4) %}
let weight{{ j }} = exp2({{ exponent % j }});
{% endfor %}
{% for j in range(own // 8) %}
put_weights(row, column / 8u + {{ j }}u, Octet(weight{{ 2 * j }}, weight{{ 2 * j + 1 }}));
{% endfor %}
sum = dot({% for j in range(own // 4) %}weight{{ j }}{{ " + " if not loop.last }}{% endfor %}, vec4(1.0));
{% endmacro %}

{% macro across_lanes(name, combine) %}
{% for distance in (1, 2, 4) if distance < lanes %}
{{ name }} = {{ combine % (name, "subgroupShuffleXor(%s, %du)" % (name, distance)) }};
{% endfor %}
{% endmacro %}

{% block declarations %}
// It branches on words of shared memory, for which workgroupUniformLoad would cost another barrier.
enable chromium_disable_uniformity_analysis;
{{ super() }}
{% endblock %}

{% block helpers %}
alias Left = subgroup_matrix_left<{{ units.dtype }}, {{ units.k }}, {{ units.m }}>;
alias Right = subgroup_matrix_right<{{ units.dtype }}, {{ units.n }}, {{ units.k }}>;
alias Sums = subgroup_matrix_result<f32, {{ units.n }}, {{ units.m }}>;

const HEADROOM = 12.0;

var<workgroup> key_tile: array<vec4<u32>, {{ keys * pitch }}>;
var<workgroup> value_tile: array<vec4<u32>, {{ keys * pitch }}>;
var<workgroup> score_tile: array<vec4<u32>, {{ rows * score_pitch }}>;
var<workgroup> weight_tile: array<vec4<u32>, {{ rows * weight_pitch }}>;
var<workgroup> doubted_at: u32;
var<workgroup> moved_at: u32;

{% for name in ("key", "value", "weight") %}
fn put_{{ name }}s(row: u32, i: u32, values: Octet) {
    let start = row * {{ weight_pitch if name == "weight" else pitch }}u;
{% if f16 %}
    {{ name }}_tile[start + i] = to_f16(values);
{% else %}
    {{ name }}_tile[start + 2u * i] = bitcast<vec4<u32>>(values.lo);
    {{ name }}_tile[start + 2u * i + 1u] = bitcast<vec4<u32>>(values.hi);
{% endif %}
}

{% endfor %}
{% for name in ("key", "value") %}
fn stage_{{ name }}(key: u32, i: u32, octet: Stored) {
    {% if name == "key" %}
    // The lanes of a row read neighbouring quads of scores, and in this order each gets consecutive keys.
    let row = 4u * (key / {{ own }}u + key % {{ own }}u / 4u * {{ lanes }}u) + key % 4u;
    {% else %}
    let row = key;
    {% endif %}
    if key >= {{ keys }}u || i >= {{ size // 8 }}u { return; }
{% if f16 and form.heads.dtype == "f16" %}
    {{ name }}_tile[row * {{ pitch }}u + i] = select(vec4(0u), octet, i < OCTETS);
{% else %}
    put_{{ name }}s(row, i, floats(select(Stored(), octet, i < OCTETS)));
{% endif %}
}

{% endfor %}
fn query_octet(start: u32, octet: u32) -> Octet {
    var values = Octet();
    if octet < OCTETS { values = Octet(queries[start + 2u * octet], queries[start + 2u * octet + 1u]); }
    return values;
}

fn masked4(scores: vec4<f32>, rule: Row, key: u32) -> vec4<f32> {
    return vec4(masked(scores.x, rule, key), masked(scores.y, rule, key + 1u), masked(scores.z, rule, key + 2u), masked(scores.w, rule, key + 3u));
}
{% endblock %}

{% block builtins %}
    @builtin(subgroup_id) subgroup_id: u32,
{% endblock %}

{% block walk %}
    // A driver that picks subgroups smaller than its largest gives more of them; the extra ones repeat work.
    let first_m = subgroup_id / {{ groups_n }}u % {{ groups_m }}u * {{ down * units.m }}u;
    let first_n = subgroup_id % {{ groups_n }}u * {{ units.n }}u;
    let first_score = first_m * {{ score_pitch }}u + first_n / 4u;
    let first_weight = first_m * {{ weight_pitch }}u;
    let row = thread / {{ lanes }}u;
    let column = thread % {{ lanes }}u * {{ own }}u;
    let own_scores = row * {{ score_pitch }}u + thread % {{ lanes }}u;
    let rule = rule_of(tile, row);
    if thread == 0u {
        doubted_at = 0xffffffffu;
        moved_at = 0xffffffffu;
    }

    let own_key = thread / {{ loaders }}u;
    let own_octet = thread % {{ loaders }}u;
{% for key in key_turns %}
    {% for ahead in range(2) %}
    var start{{ ahead }}_{{ key }} = key_start(tile, {{ position(ahead, key) }}, last);
    {% endfor %}
    var page{{ key }} = page_of(tile.chunk.table, {{ position(2, key) }});
{% endfor %}
{{ load("key", 0, "var ") | indent(4, true) }}
{{ load("value", 0, "var ") | indent(4, true) }}

    // Each query is scaled by a power of two that puts its largest element near the top of f16's range.
    let query = query_start(tile, row);
    var max_abs = 0u;
{% for first in rounds %}
    {% for j in range(own // 8) %}
    let query{{ first }}_{{ j }} = query_octet(query, column / 8u + {{ first // 8 + j }}u);
    max_abs = max(max_abs, max_abs_bits(query{{ first }}_{{ j }}));
    {% endfor %}
{% endfor %}
{{ across_lanes("max_abs", "max(%s, %s)") | indent(4, true) }}
    let exponent = max(max_abs >> 23u, 16u);
    let to_range = bitcast<f32>((268u - exponent) << 23u);
    let from_range = bitcast<f32>((exponent - 14u) << 23u);
{{ stage("key") | indent(4, true) }}
{{ load("key", 1) | indent(4, true) }}
{% for first in rounds %}
    {% if not loop.first %}
    workgroupBarrier();
    {% endif %}
    {% for j in range(own // 8) %}
    put_weights(row, column / 8u + {{ j }}u, scaled(query{{ first }}_{{ j }}, to_range));
    {% endfor %}
    workgroupBarrier();
    {% for i in range(down) %}
        {% for k in range(first, [first + keys, size] | min, units.k) %}
    let q{{ i }}_{{ k }} = subgroupMatrixLoad<Left, row_major>(&weight_tile, first_weight + {{ i * units.m * weight_pitch + (k - first) // packed }}u, {{ weight_pitch }}u);
        {% endfor %}
    {% endfor %}
{% endfor %}
    {
{{ score_keys() | indent(8, true) }}
{{ store_sums("scores", 0, keys) | indent(8, true) }}
    }

    var reference = MASKED;
    var total = 0.0;
{% for first in rounds %}
{% call(fragment, place) each_sum(first, size) %}
    var output{{ fragment }} = Sums();
{% endcall %}
{% endfor %}
    workgroupBarrier();
    // NVIDIA's compiler unrolls a loop that ends at its top or bottom, far beyond the instruction cache.
    loop {
        // This tile's values, and the next tile's keys.
{{ stage("value") | indent(8, true) }}
{{ stage("key") | indent(8, true) }}
{% for key in key_turns %}
        start0_{{ key }} = start1_{{ key }};
        start1_{{ key }} = key_row(slot_in(page{{ key }}, {{ position(2, key) }}), tile.kv_head);
{% endfor %}
        if key0 + stride < span.y {
{% for key in key_turns %}
            page{{ key }} = page_of(tile.chunk.table, {{ position(3, key) }});
{% endfor %}
{{ load("value", 0) | indent(12, true) }}
{{ load("key", 1) | indent(12, true) }}
        }
        var sum = 0.0;
{% if form.rule != "explicit" %}
    {% for j in range(own // 4) %}
        let raw{{ j }} = bitcast<vec4<f32>>(score_tile[own_scores + {{ j * lanes }}u]);
    {% endfor %}
{{ weigh("fma(raw%d, vec4(from_range), vec4(-max(reference, -1e38)))") | indent(8, true) }}
        if (sum > exp2(HEADROOM)) | (key0 < rule.first) | (key0 + {{ keys }}u > rule.end) { doubted_at = key0; }
{% endif %}
        workgroupBarrier();

        if {{ "true" if form.rule == "explicit" else "doubted_at == key0" }} {
            var highest = vec4(MASKED);
{% for j in range(own // 4) %}
            let score{{ j }} = masked4(bitcast<vec4<f32>>(score_tile[own_scores + {{ j * lanes }}u]) * from_range, rule, key0 + column + {{ 4 * j }}u);
            highest = max(highest, score{{ j }});
{% endfor %}
            var largest = max(max(highest.x, highest.y), max(highest.z, highest.w));
{{ across_lanes("largest", "max(%s, %s)") | indent(12, true) }}
            var fade = 1.0;
            if largest > reference + HEADROOM {
                fade = exp2(reference - largest);
                if reference != MASKED { moved_at = key0; }
                reference = largest;
            }
            total *= fade;
            // While a row has seen nothing, this still takes its masked scores to zero.
{{ weigh("score%d - max(reference, -1e38)") | indent(12, true) }}
            workgroupBarrier();
            if moved_at == key0 {
{% for first in rounds %}
{{ store_sums("output", first, size) | indent(16, true) }}
                workgroupBarrier();
                for (var at = own_scores; at < own_scores + {{ keys // 4 }}u; at += {{ lanes }}u) {
                    score_tile[at] = bitcast<vec4<u32>>(bitcast<vec4<f32>>(score_tile[at]) * fade);
                }
                workgroupBarrier();
{% call(fragment, place) each_sum(first, size) %}
                output{{ fragment }} = subgroupMatrixLoad<Sums, row_major>(&score_tile, {{ place }}{{ score_pitch }}u);
{% endcall %}
                workgroupBarrier();
{% endfor %}
            }
        }
        total += sum;
{{ score_keys() | indent(8, true) }}
{{ store_sums("scores", 0, keys) | indent(8, true) }}
{% for k in range(0, keys, units.k) %}
    {% for i in range(down) %}
        let p{{ i }}_{{ k }} = subgroupMatrixLoad<Left, row_major>(&weight_tile, first_weight + {{ i * units.m * weight_pitch + k // packed }}u, {{ weight_pitch }}u);
    {% endfor %}
    {% for n in range(0, size, across) %}
        let v{{ k }}_{{ n }} = subgroupMatrixLoad<Right, row_major>(&value_tile, (first_n + {{ n }}u) / {{ packed }}u + {{ k * pitch }}u, {{ pitch }}u);
        {% for i in range(down) %}
        output{{ i }}_{{ n }} = subgroupMatrixMultiplyAccumulate(p{{ i }}_{{ k }}, v{{ k }}_{{ n }}, output{{ i }}_{{ n }});
        {% endfor %}
    {% endfor %}
{% endfor %}
        key0 += stride;
        if key0 >= span.y { break; }
        workgroupBarrier();
    }

{{ across_lanes("total", "%s + %s") | indent(4, true) }}
{% for first in rounds %}
    workgroupBarrier();
{{ store_sums("output", first, size) | indent(4, true) }}
    workgroupBarrier();
    for (var j = thread % {{ lanes }}u; j < {{ keys // 4 }}u; j += {{ lanes }}u) {
        let sums = bitcast<vec4<f32>>(score_tile[row * {{ score_pitch }}u + j]);
        store_row_quad(tile, row, part, {{ first // 4 }}u + j, sums, vec2(reference, total));
    }
{% endfor %}
{% endblock %}
