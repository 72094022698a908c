{# Latent attention on matrix units, with f32 sums. A head's query and result are too long for one subgroup's
   registers, so each subgroup keeps a share of their columns for all the heads. A tile of 16 cached rows comes to
   shared memory once, and serves as keys and as values.

   Each subgroup leaves its share of the scores in `lines`. Four threads a head add those up and make the weights.
   As in matrix.wgsl, their reference moves only when a score exceeds it by HEADROOM, and only then do the results
   pass through `lines` to be scaled. Parameters: subgroups, units. #}
{% extends "attention/latent_frame.wgsl" %}
{% set keys, sharers, pitch = kernel.keys, kernel.threads // kernel.keys, kernel.padded // 8 + 1 %}
{% set loads, steps = range(0, kernel.padded // 8, sharers), range(0, kernel.padded, subgroups * units.k) %}
{% set down, across = range(0, rows, units.m), range(0, keys, units.n) %}
{% set columns = rank // subgroups %}

{% macro in_lines(i, n) %}own_lines + {{ i }}u * LINE + {{ n // 4 }}u{% endmacro %}

{# Puts 16 columns of each subgroup's results in its lines. #}
{% macro store_results(first) %}
if multiplies {
{% for i in down %}
    {% for n in across %}
    subgroupMatrixStore<row_major>(&lines, {{ in_lines(i, n) }}, result{{ i }}_{{ first + n }}, LINE);
    {% endfor %}
{% endfor %}
}
workgroupBarrier();
{% endmacro %}

{% block helpers %}
alias Left = subgroup_matrix_left<f16, {{ units.k }}, {{ units.m }}>;
alias Right = subgroup_matrix_right<f16, {{ units.n }}, {{ units.k }}>;
alias Sums = subgroup_matrix_result<f32, {{ units.n }}, {{ units.m }}>;

const HEADROOM = 12.0;
const ROWS = {{ rows }}u;
const PITCH = {{ pitch }}u;
const LINE = 5u;  // 16 sums, and padding
const WEIGHT_LINE = 3u;  // 16 weights, and padding
const LINE_QUADS = {{ 4 * subgroups * rows }}u;

var<workgroup> tile: array<vec4<u32>, {{ keys * pitch }}>;
var<workgroup> lines: array<vec4<u32>, {{ 5 * subgroups * rows }}>;
var<workgroup> weights: array<vec4<u32>, {{ 3 * rows }}>;
var<workgroup> maxima: array<u32, THREADS>;
var<workgroup> row_values: array<vec2<f32>, ROWS>;
var<workgroup> moved_at: u32;

fn stage(row: u32, octet: u32, values: vec4<u32>) {
    if octet < PITCH - 1u { tile[row * PITCH + octet] = select(vec4(0u), values, octet < OCTETS); }
}

// Quad i of the lines, without their padding.
fn line_quad(i: u32) -> vec4<f32> { return bitcast<vec4<f32>>(lines[i + i / 4u]); }
{% endblock %}

{% block builtins %}
    @builtin(subgroup_id) subgroup: u32,
{% endblock %}

{% block walk %}
    // A driver that picks subgroups smaller than its largest gives more of them, and the extra ones do not multiply.
    let multiplies = subgroup < {{ subgroups }}u;
    let share = min(subgroup, {{ subgroups - 1 }}u);
    let own_lines = share * ROWS * LINE;
    let tile_row = thread / {{ sharers }}u;
    let weighs = thread < 4u * ROWS;
    var key0 = part * KEYS;
    if thread == 0u { moved_at = 0xffffffffu; }
{% for j in steps %}
    let depth{{ j }} = min(share * {{ units.k }}u + {{ j }}u, {{ kernel.padded - units.k }}u) / 8u;
{% endfor %}
    var start = row_start(token, key0 + tile_row);
{% for j in loads %}
    let octet{{ j }} = thread % {{ sharers }}u + {{ j }}u;
    var next{{ j }} = fetch(start, min(octet{{ j }}, OCTETS - 1u));
{% endfor %}

    // Each query is scaled by a power of two that puts its largest element near the top of f16's range.
{% for first in range(0, rows, keys) %}
    var largest{{ first }} = 0u;
    {% for j in loads %}
    let query{{ first }}_{{ j }} = query_octet(token, head0 + {{ first }}u + tile_row, min(octet{{ j }}, OCTETS - 1u));
    largest{{ first }} = max(largest{{ first }}, max_abs_bits(query{{ first }}_{{ j }}));
    {% endfor %}
    maxima[thread] = largest{{ first }};
    workgroupBarrier();
    for (var i = 0u; i < {{ sharers }}u; i++) { largest{{ first }} = max(largest{{ first }}, maxima[tile_row * {{ sharers }}u + i]); }
    let exponent{{ first }} = max(largest{{ first }} >> 23u, 16u);
    if octet0 == 0u { row_values[{{ first }}u + tile_row] = vec2(bitcast<f32>((exponent{{ first }} - 14u) << 23u)); }
    {% for j in loads %}
    stage(tile_row, octet{{ j }}, to_f16(scaled(query{{ first }}_{{ j }}, bitcast<f32>((268u - exponent{{ first }}) << 23u))));
    {% endfor %}
    workgroupBarrier();
    {% for i in range(0, keys, units.m) %}
        {% for j in steps %}
    let q{{ first + i }}_{{ j }} = subgroupMatrixLoad<Left, row_major>(&tile, {{ i }}u * PITCH + depth{{ j }}, PITCH);
        {% endfor %}
    {% endfor %}
{% endfor %}
    let from_range = row_values[thread / 4u % ROWS].x * bitcast<f32>(p.scale);

    var reference = MASKED;
    var total = 0.0;
{% for i in down %}
    {% for n in range(0, columns, units.n) %}
    var result{{ i }}_{{ n }} = Sums();
    {% endfor %}
{% endfor %}
    for (; key0 <= token.position; key0 += stride) {
        workgroupBarrier();
{% for j in loads %}
        stage(tile_row, octet{{ j }}, {{ "next%d" % j if heads.dtype == "f16" else "to_f16(floats(next%d))" % j }});
{% endfor %}
        if key0 + stride <= token.position {
            start = row_start(token, key0 + stride + tile_row);
{% for j in loads %}
            next{{ j }} = fetch(start, min(octet{{ j }}, OCTETS - 1u));
{% endfor %}
        }
        workgroupBarrier();

        if multiplies {
{% for n in across %}
    {% for i in down %}
            var scores{{ i }}_{{ n }} = Sums();
    {% endfor %}
    {% for j in steps %}
            {{ "if share < %du " % ((kernel.padded - j) // units.k) if j + subgroups * units.k > kernel.padded }}{
                let k = subgroupMatrixLoad<Right, col_major>(&tile, {{ n }}u * PITCH + depth{{ j }}, PITCH);
        {% for i in down %}
                scores{{ i }}_{{ n }} = subgroupMatrixMultiplyAccumulate(q{{ i }}_{{ j }}, k, scores{{ i }}_{{ n }});
        {% endfor %}
            }
    {% endfor %}
    {% for i in down %}
            subgroupMatrixStore<row_major>(&lines, {{ in_lines(i, n) }}, scores{{ i }}_{{ n }}, LINE);
    {% endfor %}
{% endfor %}
        }
        workgroupBarrier();

        if weighs {
            var scores = vec4(0.0);
{% for s in range(subgroups) %}
            scores += line_quad({{ 4 * s * rows }}u + thread);
{% endfor %}
            let seen = key0 + thread % 4u * 4u + vec4(0u, 1u, 2u, 3u) <= vec4(token.position);
            scores = select(vec4(MASKED), scores * from_range, seen);
            var largest = max(max(scores.x, scores.y), max(scores.z, scores.w));
            largest = max(largest, subgroupShuffleXor(largest, 1u));
            largest = max(largest, subgroupShuffleXor(largest, 2u));
            var fade = 1.0;
            if largest > reference + HEADROOM {
                fade = exp2(reference - largest);
                if reference != MASKED { moved_at = key0; }
                reference = largest;
            }
            let shares = exp2(scores - reference);
            total = fma(total, fade, dot(shares, vec4(1.0)));
            let packed = vec2(pack2x16float(shares.xy), pack2x16float(shares.zw));
            let following = subgroupShuffleXor(packed, 1u);
            if thread % 2u == 0u { weights[thread / 4u * WEIGHT_LINE + thread % 4u / 2u] = vec4(packed, following); }
            if thread % 4u == 0u { row_values[thread / 4u] = vec2(fade); }
        }

        if workgroupUniformLoad(&moved_at) == key0 {
{% for first in range(0, columns, keys) %}
{{ store_results(first) | indent(12, true) }}
            for (var i = thread; i < LINE_QUADS; i += THREADS) {
                lines[i + i / 4u] = bitcast<vec4<u32>>(line_quad(i) * row_values[i / 4u % ROWS].x);
            }
            workgroupBarrier();
    {% for i in down %}
        {% for n in across %}
            result{{ i }}_{{ first + n }} = subgroupMatrixLoad<Sums, row_major>(&lines, {{ in_lines(i, n) }}, LINE);
        {% endfor %}
    {% endfor %}
            workgroupBarrier();
{% endfor %}
        }

        if multiplies {
{% for k in range(0, keys, units.k) %}
    {% for i in down %}
            let w{{ i }}_{{ k }} = subgroupMatrixLoad<Left, row_major>(&weights, {{ i }}u * WEIGHT_LINE + {{ k // 8 }}u, WEIGHT_LINE);
    {% endfor %}
    {% for n in range(0, columns, units.n) %}
            let v{{ k }}_{{ n }} = subgroupMatrixLoad<Right, row_major>(&tile, {{ k }}u * PITCH + share * {{ columns // 8 }}u + {{ n // 8 }}u, PITCH);
        {% for i in down %}
            result{{ i }}_{{ n }} = subgroupMatrixMultiplyAccumulate(w{{ i }}_{{ k }}, v{{ k }}_{{ n }}, result{{ i }}_{{ n }});
        {% endfor %}
    {% endfor %}
{% endfor %}
        }
    }

    total += subgroupShuffleXor(total, 1u);
    total += subgroupShuffleXor(total, 2u);
{% for first in range(0, columns, keys) %}
    workgroupBarrier();
    {% if loop.first %}
    if weighs && thread % 4u == 0u { row_values[thread / 4u] = vec2(reference, total); }
    {% endif %}
{{ store_results(first) | indent(4, true) }}
    for (var i = thread; i < LINE_QUADS; i += THREADS) {
        let row = i / 4u % ROWS;
        let quad = i / 4u / ROWS * {{ columns // 4 }}u + {{ first // 4 }}u + i % 4u;
        if head0 + row < p.heads { store_quad(token.first, head0 + row, part, quad, line_quad(i), row_values[row]); }
    }
{% endfor %}
{% endblock %}
