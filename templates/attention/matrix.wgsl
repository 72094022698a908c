{# Attention of many tokens on matrix units, with f32 sums. Each subgroup keeps the queries and the output of its
   rows in fragments. Keys and values pass through shared memory, loaded a tile ahead.

   A thread cannot read a fragment, so each row has a line in `lines`. Its scores go there, `lanes` threads turn
   them into weights in place, and the subgroup reads those back. The weights are relative to a reference that
   moves only when a score exceeds it by HEADROOM; only then does the output pass through `lines` to be scaled.

   Parameters: subgroups, down (fragments of rows a subgroup), lanes, keys, units. #}
{% extends "attention/chunked.wgsl" %}
{% set f16 = units.dtype == "f16" %}
{% set packed = 8 if f16 else 4 %}
{% set size, own = kernel.padded, keys // lanes %}
{% set pitch, line = size // packed + 1, keys // 4 + 1 %}
{% set loads = range(0, keys * size // 8, kernel.threads) %}
{% set rounds = range(0, size, keys) %}

{# Where fragment i of the subgroup's rows has operand `column` of a line. Each lane's operands start where its scores did. #}
{% macro operand_at(i, column) %}first_line + {{ i * units.m * line + column // own * own // 4 + column % own // packed }}u{% endmacro %}
{% macro sums_at(i, column) %}first_line + {{ i * units.m * line + column // 4 }}u{% endmacro %}

{% macro store_output(first) %}
{% for i in range(down) %}
    {% for n in range(first, [first + keys, size] | min, units.n) %}
subgroupMatrixStore<row_major>(&lines, {{ sums_at(i, n - first) }}, output{{ i }}_{{ n }}, {{ line }}u);
    {% endfor %}
{% endfor %}
{% endmacro %}

{% block helpers %}
alias Left = subgroup_matrix_left<{{ units.dtype }}, {{ units.k }}, {{ units.m }}>;
alias Right = subgroup_matrix_right<{{ units.dtype }}, {{ units.n }}, {{ units.k }}>;
alias Sums = subgroup_matrix_result<f32, {{ units.n }}, {{ units.m }}>;

const HEADROOM = 12.0;
const PADDED_OCTETS = {{ size // 8 }}u;

var<workgroup> key_tile: array<vec4<u32>, {{ keys * pitch }}>;
var<workgroup> value_tile: array<vec4<u32>, {{ keys * pitch }}>;
var<workgroup> lines: array<vec4<u32>, {{ rows * line }}>;
var<workgroup> moved_at: u32;

{% for name in ("key_tile", "value_tile", "lines") %}
fn put_in_{{ name }}(start: u32, i: u32, values: Octet) {
{% if f16 %}
    {{ name }}[start + i] = to_f16(values);
{% else %}
    {{ name }}[start + 2u * i] = bitcast<vec4<u32>>(values.lo);
    {{ name }}[start + 2u * i + 1u] = bitcast<vec4<u32>>(values.hi);
{% endif %}
}

{% endfor %}
{% for name in ("key", "value") %}
fn stage_{{ name }}(i: u32, octet: Stored) {
    if i >= {{ keys }}u * PADDED_OCTETS { return; }
    let start = i / PADDED_OCTETS * {{ pitch }}u;
    if i % PADDED_OCTETS >= OCTETS {
        put_in_{{ name }}_tile(start, i % PADDED_OCTETS, Octet());
    } else {
{% if f16 and form.heads.dtype == "f16" %}
        {{ name }}_tile[start + i % PADDED_OCTETS] = octet;
{% else %}
        put_in_{{ name }}_tile(start, i % PADDED_OCTETS, floats(octet));
{% endif %}
    }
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
    @builtin(subgroup_id) subgroup: u32,
{% endblock %}

{% block walk %}
    // A driver that picks subgroups smaller than its largest gives more of them, and the extra ones do not multiply.
    let multiplies = subgroup < {{ subgroups }}u;
    let first_line = min(subgroup, {{ subgroups - 1 }}u) * {{ down * units.m * line }}u;
    let row = thread / {{ lanes }}u;
    let column = thread % {{ lanes }}u * {{ own }}u;
    let own_line = row * {{ line }}u + column / 4u;
    let rule = rule_of(tile, row);
    if thread == 0u { moved_at = 0xffffffffu; }

{% for i in loads %}
    let octet{{ i }} = min((thread + {{ i }}u) % PADDED_OCTETS, OCTETS - 1u);
    let own_key{{ i }} = (thread + {{ i }}u) / PADDED_OCTETS;
    var start{{ i }} = key_start(tile, key0 + own_key{{ i }}, last);
    var next_key{{ i }} = fetch(start{{ i }}, octet{{ i }});
    var next_value{{ i }} = fetch(start{{ i }} + ROW, octet{{ i }});
{% endfor %}

    // Each query is scaled by a power of two that puts its largest element near the top of f16's range.
    let query = query_start(tile, row);
    var max_abs = 0u;
{% for first in rounds %}
    {% for j in range(own // 8) %}
    let query{{ first }}_{{ j }} = query_octet(query, column / 8u + {{ first // 8 + j }}u);
    max_abs = max(max_abs, max_abs_bits(query{{ first }}_{{ j }}));
    {% endfor %}
{% endfor %}
{% for distance in (1, 2, 4) if distance < lanes %}
    max_abs = max(max_abs, subgroupShuffleXor(max_abs, {{ distance }}u));
{% endfor %}
    let exponent = max(max_abs >> 23u, 16u);
    let to_range = bitcast<f32>((268u - exponent) << 23u);
    let from_range = bitcast<f32>((exponent - 14u) << 23u);
{% for first in rounds %}
    {% for j in range(own // 8) %}
    put_in_lines(own_line, {{ j }}u, scaled(query{{ first }}_{{ j }}, to_range));
    {% endfor %}
    workgroupBarrier();
    {% for i in range(down) %}
        {% for k in range(first, [first + keys, size] | min, units.k) %}
    let q{{ i }}_{{ k }} = subgroupMatrixLoad<Left, row_major>(&lines, {{ operand_at(i, k - first) }}, {{ line }}u);
        {% endfor %}
    {% endfor %}
    {% if loop.last %}
        {% for i in loads %}
    stage_key(thread + {{ i }}u, next_key{{ i }});
    start{{ i }} = key_start(tile, key0 + stride + own_key{{ i }}, last);
    next_key{{ i }} = fetch(start{{ i }}, octet{{ i }});
        {% endfor %}
    {% endif %}
    workgroupBarrier();
{% endfor %}

    var reference = MASKED;
    var totals = vec4(0.0);
{% for i in range(down) %}
    {% for n in range(0, size, units.n) %}
    var output{{ i }}_{{ n }} = Sums();
    {% endfor %}
{% endfor %}
    for (; key0 < span.y; key0 += stride) {
        if multiplies {
{% for n in range(0, keys, units.n) %}
    {% for i in range(down) %}
            var scores{{ i }}_{{ n }} = Sums();
    {% endfor %}
{% endfor %}
{% for k in range(0, size, units.k) %}
    {% for n in range(0, keys, units.n) %}
            let k{{ n }}_{{ k }} = subgroupMatrixLoad<Right, col_major>(&key_tile, {{ n * pitch + k // packed }}u, {{ pitch }}u);
        {% for i in range(down) %}
            scores{{ i }}_{{ n }} = subgroupMatrixMultiplyAccumulate(q{{ i }}_{{ k }}, k{{ n }}_{{ k }}, scores{{ i }}_{{ n }});
        {% endfor %}
    {% endfor %}
{% endfor %}
{% for n in range(0, keys, units.n) %}
    {% for i in range(down) %}
            subgroupMatrixStore<row_major>(&lines, {{ sums_at(i, n) }}, scores{{ i }}_{{ n }}, {{ line }}u);
    {% endfor %}
{% endfor %}
        }
        workgroupBarrier();

        // This tile's values, and the next tile's keys.
{% for i in loads %}
        stage_value(thread + {{ i }}u, next_value{{ i }});
        stage_key(thread + {{ i }}u, next_key{{ i }});
{% endfor %}
        if key0 + stride < span.y {
{% for i in loads %}
            next_value{{ i }} = fetch(start{{ i }} + ROW, octet{{ i }});
            start{{ i }} = key_start(tile, key0 + 2u * stride + own_key{{ i }}, last);
            next_key{{ i }} = fetch(start{{ i }}, octet{{ i }});
{% endfor %}
        }

{% for j in range(own // 4) %}
        var score{{ j }} = bitcast<vec4<f32>>(lines[own_line + {{ j }}u]) * from_range;
{% endfor %}
        if {{ "true" if form.rule == "explicit" else "key0 < rule.first || key0 + %du > rule.end" % keys }} {
{% for j in range(own // 4) %}
            score{{ j }} = masked4(score{{ j }}, rule, key0 + column + {{ 4 * j }}u);
{% endfor %}
        }
        var highest = score0;
{% for j in range(1, own // 4) %}
        highest = max(highest, score{{ j }});
{% endfor %}
        var largest = max(max(highest.x, highest.y), max(highest.z, highest.w));
{% for distance in (1, 2, 4) if distance < lanes %}
        largest = max(largest, subgroupShuffleXor(largest, {{ distance }}u));
{% endfor %}
        var fade = 1.0;
        if largest > reference + HEADROOM {
            fade = exp2(reference - largest);
            totals *= fade;
            if reference != MASKED { moved_at = key0; }
            reference = largest;
        }
        // While a row has seen nothing, this still takes its masked scores to zero.
        let subtracted = max(reference, -1e38);
{% for j in range(own // 8) %}
        let weights{{ j }} = Octet(exp2(score{{ 2 * j }} - subtracted), exp2(score{{ 2 * j + 1 }} - subtracted));
        totals += weights{{ j }}.lo + weights{{ j }}.hi;
        put_in_lines(own_line, {{ j }}u, weights{{ j }});
{% endfor %}

        if workgroupUniformLoad(&moved_at) == key0 {
{% for first in rounds %}
            if multiplies {
{{ store_output(first) | indent(16, true) }}
            }
            workgroupBarrier();
            for (var j = 0u; j < {{ own // 4 }}u; j++) {
                lines[own_line + j] = bitcast<vec4<u32>>(bitcast<vec4<f32>>(lines[own_line + j]) * fade);
            }
            workgroupBarrier();
    {% for i in range(down) %}
        {% for n in range(first, [first + keys, size] | min, units.n) %}
            output{{ i }}_{{ n }} = subgroupMatrixLoad<Sums, row_major>(&lines, {{ sums_at(i, n - first) }}, {{ line }}u);
        {% endfor %}
    {% endfor %}
            workgroupBarrier();
{% endfor %}
{% for j in range(own // 8) %}
            put_in_lines(own_line, {{ j }}u, weights{{ j }});
{% endfor %}
            workgroupBarrier();
        }

        if multiplies {
{% for k in range(0, keys, units.k) %}
    {% for i in range(down) %}
            let p{{ i }}_{{ k }} = subgroupMatrixLoad<Left, row_major>(&lines, {{ operand_at(i, k) }}, {{ line }}u);
    {% endfor %}
    {% for n in range(0, size, units.n) %}
            let v{{ k }}_{{ n }} = subgroupMatrixLoad<Right, row_major>(&value_tile, {{ k * pitch + n // packed }}u, {{ pitch }}u);
        {% for i in range(down) %}
            output{{ i }}_{{ n }} = subgroupMatrixMultiplyAccumulate(p{{ i }}_{{ k }}, v{{ k }}_{{ n }}, output{{ i }}_{{ n }});
        {% endfor %}
    {% endfor %}
{% endfor %}
        }
    }

    var total = dot(totals, vec4(1.0));
{% for distance in (1, 2, 4) if distance < lanes %}
    total += subgroupShuffleXor(total, {{ distance }}u);
{% endfor %}
{% for first in rounds %}
    workgroupBarrier();
    if multiplies {
{{ store_output(first) | indent(8, true) }}
    }
    workgroupBarrier();
    for (var j = thread % {{ lanes }}u; j < {{ keys // 4 }}u; j += {{ lanes }}u) {
        let sums = bitcast<vec4<f32>>(lines[row * {{ line }}u + j]);
        store_row_quad(tile, row, part, {{ first // 4 }}u + j, sums, vec2(reference, total));
    }
{% endfor %}
{% endblock %}
