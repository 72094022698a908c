{# The product of one input row (gemv) or a few (few_row), which reads each weight once for all of them.

   `lanes` neighbouring threads take neighbouring weight rows, `columns` rows each, and share their loads of x.
   The workgroup's `slices` such groups interleave along K, with `unroll` loads in flight, and their sums meet
   in workgroup memory. A step along K is a run of a quantized weight, or four elements of a dense one.

   Parameters: rows, lanes, columns, slices, unroll, ahead (load the weights a trip early), and rounding:
     none     f32 throughout
     before   x arrives as int8
     inline   eight lanes round a run of x together, which saves the dispatch that would do it. With one row
              and form.norm they apply an RMS norm too: its gains before rounding, its divisor to the sums. #}
{% extends "matmul/product.wgsl" %}
{% import "lib/dense.wgsl" as dense %}
{% import "matmul/int8.wgsl" as bytes %}
{% set weights = form.named_weights %}
{% set step = kernel.step %}

{# The sum of `count` terms. The workgroup waits for it, and a tree is done sooner than a chain. #}
{% macro pairwise(term, first, count, stride) -%}
{% set half = count // 2 -%}
{{ "(%s + %s)" % (pairwise(term, first, half, stride), pairwise(term, first + half * stride, count - half, stride)) if half else term % first }}
{%- endmacro %}

{% block helpers %}
var<workgroup> sums: array<f32, {{ kernel.sum_slots }}>;

fn sum_of_slices(i: u32) -> f32 { return {{ pairwise("sums[%du + i]", 0, slices, kernel.sum_pitch) }}; }

{% if rounding == "none" %}
fn dot4(a: vec4<f32>, b: vec4<f32>, sum: f32) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}
{% else %}
{% for name, w in weights.items() %}
{{ bytes.product(name, w.format, w.format.zero) }}
{% endfor %}
{% endif %}
{% if rounding == "inline" %}
fn round_together(quad: vec4<f32>, subgroup_lane: u32) -> Rounded {
    var peak = peak_bits(quad);
    {% for distance in (1, 2, 4) %}
    peak = max(peak, subgroupShuffleXor(peak, {{ distance }}u));
    {% endfor %}
    let scale = scale_for(peak);
    let bytes = to_bytes(quad, scale);
    {% for j in range(8) %}
    let word{{ j }} = subgroupShuffle(bytes, (subgroup_lane & ~7u) + {{ j }}u);
    {% endfor %}
    return rounded(vec4(word0, word1, word2, word3), vec4(word4, word5, word6, word7), scale);
}
{% endif %}
{% if form.norm %}

var<storage, read> gains: array<vec4<f32>>;
var<workgroup> slice_squares: array<f32, {{ slices }}>;
{% endif %}
{% endblock %}

{% block builtins %}
{% if rounding == "inline" %}
    @builtin(subgroup_invocation_id) subgroup_lane: u32,
{% endif %}
{% endblock %}

{% block body %}
    let lane = thread % {{ lanes }}u;
    let slice = thread / {{ lanes }}u;
{% for m in range(rows) %}
    let x_row{{ m }} = x_row(x_start(batch), min(m0 + {{ m }}u, p.m - 1u));
{% endfor %}
{% for w in weights %}{% for c in range(columns) %}
    let {{ w }}_row{{ c }} = {{ w }}_row({{ w }}_start(batch), min(n0 + {{ c * lanes }}u + lane, p.n - 1u));
    {% for m in range(rows) %}
    var {{ w }}_sum{{ c }}_{{ m }} = 0.0;
    {% endfor %}
{% endfor %}{% endfor %}
{% if form.norm %}
    var squares = 0.0;
{% endif %}

{% for u in range(unroll) if ahead %}{% for w in weights %}{% for c in range(columns) %}
    var {{ w }}_next{{ u }}_{{ c }} = {{ w }}_fetch({{ w }}_row{{ c }}, k0 / {{ step }}u + {{ u * slices }}u + slice);
{% endfor %}{% endfor %}{% endfor %}

    // Every thread makes the same trips, as subgroup operations require. Weights past K are zero.
    for (var k = k0; k < k1; k += {{ kernel.tile_k }}u) {
{% for u in range(unroll) %}
        let i{{ u }} = k / {{ step }}u + {{ u * slices }}u + slice;
    {% for w in weights %}{% for c in range(columns) %}
        {% if ahead %}
        let {{ w }}_raw{{ u }}_{{ c }} = {{ w }}_next{{ u }}_{{ c }};
        {{ w }}_next{{ u }}_{{ c }} = {{ w }}_fetch({{ w }}_row{{ c }}, i{{ u }} + {{ unroll * slices }}u);
        {% else %}
        let {{ w }}_raw{{ u }}_{{ c }} = {{ w }}_fetch({{ w }}_row{{ c }}, i{{ u }});
        {% endif %}
    {% endfor %}{% endfor %}
    {% if step == 32 %}
        let first_quad{{ u }} = 8u * min(i{{ u }}, p.k / 32u - 1u);
    {% endif %}
    {% if rounding == "inline" %}
        {% for m in range(rows) %}
        var quad{{ u }}_{{ m }} = x_floats(x_load(x_row{{ m }}, first_quad{{ u }} + lane));
        {% endfor %}
        {% if form.norm %}
        squares += select(0.0, dot(quad{{ u }}_0, quad{{ u }}_0), i{{ u }} < p.k / 32u);
        quad{{ u }}_0 *= gains[first_quad{{ u }} + lane];
        {% endif %}
    {% endif %}
{% endfor %}
{% for u in range(unroll) %}
        {
    {% for w in weights %}{% for c in range(columns) %}
        {% if step == 32 %}
            let {{ w }}{{ c }} = {{ w }}_unpack({{ w }}_raw{{ u }}_{{ c }}, {{ w }}_row{{ c }}, i{{ u }});
        {% else %}
            let {{ w }}{{ c }} = {{ w }}_floats({{ w }}_raw{{ u }}_{{ c }});
        {% endif %}
    {% endfor %}{% endfor %}
    {% if rounding != "none" or step == 4 %}
        {% for m in range(rows) %}
            {% if rounding == "inline" %}
            let x{{ m }} = round_together(quad{{ u }}_{{ m }}, subgroup_lane);
            {% elif rounding == "before" %}
            let x{{ m }} = x_fetch(x_row{{ m }}, i{{ u }});
            {% else %}
            let x{{ m }} = x_floats(x_fetch(x_row{{ m }}, i{{ u }}));
            {% endif %}
            {% for w in weights %}{% for c in range(columns) %}
            {{ w }}_sum{{ c }}_{{ m }} = {{ "dot4" if step == 4 else w ~ "_product" }}({{ w }}{{ c }}, x{{ m }}, {{ w }}_sum{{ c }}_{{ m }});
            {% endfor %}{% endfor %}
        {% endfor %}
    {% elif kernel.scales_sums %}
        {% for half, scale in (("lo", "x"), ("hi", "y")) %}
            {% for j in range(4) %}
            let x_{{ half }}{{ j }} = x_floats(x_load(x_row0, first_quad{{ u }} + {{ j + (4 if half == "hi" else 0) }}u));
            {% endfor %}
            {% for w in weights %}{% for c in range(columns) %}
            var {{ w }}_{{ half }}{{ c }} = 0.0;
                {% for j in range(4) %}
            {{ w }}_{{ half }}{{ c }} = dot4({{ w }}_steps({{ w }}{{ c }}.{{ half }}[{{ j }}]), x_{{ half }}{{ j }}, {{ w }}_{{ half }}{{ c }});
                {% endfor %}
            {{ w }}_sum{{ c }}_0 += {{ w }}_{{ half }}{{ c }} * ({{ w }}{{ c }}.scale.{{ scale }} * 8192.0) * {{ w }}{{ c }}.gain;
            {% endfor %}{% endfor %}
        {% endfor %}
    {% else %}
        {% for j in range(8) %}
            {% for w in weights %}{% for c in range(columns) %}
            let {{ w }}{{ c }}_{{ j }} = {{ w }}_floats({{ w }}{{ c }}, {{ (j >= 4) | lower }}, {{ j % 4 }}u);
            {% endfor %}{% endfor %}
            {% for m in range(rows) %}
            let x{{ m }}_{{ j }} = x_floats(x_load(x_row{{ m }}, first_quad{{ u }} + {{ j }}u));
                {% for w in weights %}{% for c in range(columns) %}
            {{ w }}_sum{{ c }}_{{ m }} = dot4({{ w }}{{ c }}_{{ j }}, x{{ m }}_{{ j }}, {{ w }}_sum{{ c }}_{{ m }});
                {% endfor %}{% endfor %}
            {% endfor %}
        {% endfor %}
    {% endif %}
        }
{% endfor %}
    }

{% if form.norm %}
    {% for distance in (1, 2, 4) %}
    squares += subgroupShuffleXor(squares, {{ distance }}u);
    {% endfor %}
    if lane == 0u { slice_squares[slice] = squares; }
{% endif %}
{% set pitch = kernel.sum_pitch %}
{% set outputs = kernel.rows_a_round * kernel.tile_n %}
{% for round in range(rows) | batch(kernel.rows_a_round) %}
    {% if not loop.first %}
    workgroupBarrier();
    {% endif %}
    {% for w in weights %}{% set first = loop.index0 * outputs %}{% for m in round %}{% for c in range(columns) %}
    sums[slice * {{ pitch }}u + {{ first + (m - round[0]) * kernel.tile_n + c * lanes }}u + lane] = {{ w }}_sum{{ c }}_{{ m }};
    {% endfor %}{% endfor %}{% endfor %}
    workgroupBarrier();
    for (var i = thread; i < {{ round | length * kernel.tile_n }}u; i += {{ kernel.threads }}u) {
        var total = vec2(sum_of_slices(i){{ ", sum_of_slices(%du + i)" % outputs if form.epilogue.gated }});
    {% if form.norm %}
        total *= inverseSqrt({{ pairwise("slice_squares[%du]", 0, slices, 1) }} / f32(p.k) + bitcast<f32>(p.eps));
    {% endif %}
        let m = m0 + {{ round[0] }}u + i / {{ kernel.tile_n }}u;
        let n = n0 + i % {{ kernel.tile_n }}u;
        if m < p.m && n < p.n { finish(output_starts(slab), m, n, total.x{{ ", total.y" if form.epilogue.gated }}); }
    }
{% endfor %}
{% endblock %}
