{# The matmul of one input row (gemv) or a few (few_row), which reads each weight once for all of them.

   `lanes` neighbouring threads take neighbouring weight rows, `columns` rows each, and share their loads of x.
   The workgroup's `slices` such groups interleave along K, with `unroll` loads in flight, and their sums meet
   in shared memory. A step along K is 32 quantized weights, or four dense ones.

   Parameters: rows, lanes, columns, slices, unroll, ahead (load the weights a trip early), and rounding:
     none     f32 throughout
     before   x arrives as int8
     inline   eight lanes round 32 values of x together, which saves the dispatch that would do it. With
              form.norm they apply an RMS norm too: its weights before rounding, its divisor to the sums. #}
{% extends "matmul/frame.wgsl" %}
{% import "matmul/int8.wgsl" as bytes %}
{% import "matmul/norm.wgsl" as rms %}
{% set step = kernel.step %}

{# The sum of `count` terms. The workgroup waits for it, and a tree is done sooner than a chain. #}
{% macro pairwise(term, first, count, stride) -%}
{% set half = count // 2 -%}
{{ "(%s + %s)" % (pairwise(term, first, half, stride), pairwise(term, first + half * stride, count - half, stride)) if half else term % first }}
{%- endmacro %}

{# The three ways to multiply step u. Here x is int8, or the weights are dense. #}
{% macro by_whole_steps(u, weight_rows) %}
{% for m in range(rows) %}
    {% if rounding == "inline" %}
            let x{{ m }} = round_together(quad{{ u }}_{{ m }}, subgroup_lane);
    {% elif rounding == "before" %}
            let x{{ m }} = x_fetch(x_row{{ m }}, i{{ u }});
    {% else %}
            let x{{ m }} = x_floats(x_fetch(x_row{{ m }}, i{{ u }}));
    {% endif %}
    {% for w, c in weight_rows %}
            {{ w }}_sum{{ c }}_{{ m }} = {{ "dot4" if step == 4 else w ~ "_multiply_add" }}({{ w }}{{ c }}, x{{ m }}, {{ w }}_sum{{ c }}_{{ m }});
    {% endfor %}
{% endfor %}
{% endmacro %}

{# One f32 row: the sum of each 16 unscaled weights is scaled. #}
{% macro by_scaled_sums(u, weight_rows) %}
{% for half, scale, first in (("lo", "x", 0), ("hi", "y", 4)) %}
    {% for j in range(4) %}
            let x_{{ half }}{{ j }} = x_floats(x_load(x_row0, first_quad{{ u }} + {{ first + j }}u));
    {% endfor %}
    {% for w, c in weight_rows %}
            var {{ w }}_{{ half }}{{ c }} = 0.0;
        {% for j in range(4) %}
            {{ w }}_{{ half }}{{ c }} = dot4({{ w }}_steps({{ w }}{{ c }}.{{ half }}[{{ j }}]), x_{{ half }}{{ j }}, {{ w }}_{{ half }}{{ c }});
        {% endfor %}
            {{ w }}_sum{{ c }}_0 += {{ w }}_{{ half }}{{ c }} * ({{ w }}{{ c }}.scale.{{ scale }} * 8192.0) * {{ w }}{{ c }}.gain;
    {% endfor %}
{% endfor %}
{% endmacro %}

{# f32 rows: the weights become floats, four at a time. #}
{% macro by_floats(u, weight_rows) %}
{% for j in range(8) %}
    {% for w, c in weight_rows %}
            let {{ w }}{{ c }}_{{ j }} = {{ w }}_floats({{ w }}{{ c }}, {{ (j >= 4) | lower }}, {{ j % 4 }}u);
    {% endfor %}
    {% for m in range(rows) %}
            let x{{ m }}_{{ j }} = x_floats(x_load(x_row{{ m }}, first_quad{{ u }} + {{ j }}u));
        {% for w, c in weight_rows %}
            {{ w }}_sum{{ c }}_{{ m }} = dot4({{ w }}{{ c }}_{{ j }}, x{{ m }}_{{ j }}, {{ w }}_sum{{ c }}_{{ m }});
        {% endfor %}
    {% endfor %}
{% endfor %}
{% endmacro %}

{% block helpers %}
var<workgroup> sums: array<f32, {{ kernel.sum_slots }}>;

fn sum_of_slices(i: u32) -> f32 { return {{ pairwise("sums[%du + i]", 0, slices, kernel.sum_pitch) }}; }

fn dot4(a: vec4<f32>, b: vec4<f32>, sum: f32) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

{% if rounding == "inline" %}
// The same weights as signed bytes, so that x needs no sums. `zero` is a power of two.
fn centred(w: Run, zero: u32) -> Run {
    let signs = vec4(0x80808080u);
    return Run((w.lo * (128u / zero)) ^ signs, (w.hi * (128u / zero)) ^ signs, w.scale * (f32(zero) / 128.0), w.offset, w.gain);
}

fn round_together(quad: vec4<f32>, subgroup_lane: u32) -> Rounded {
    var largest = max_abs_bits(quad);
    {% for distance in (1, 2, 4) %}
    largest = max(largest, subgroupShuffleXor(largest, {{ distance }}u));
    {% endfor %}
    let scale = scale_for(largest);
    let bytes = to_bytes(quad, scale);
    {% for j in range(8) %}
    let word{{ j }} = subgroupShuffle(bytes, (subgroup_lane & ~7u) + {{ j }}u);
    {% endfor %}
    return rounded(vec4(word0, word1, word2, word3), vec4(word4, word5, word6, word7), scale);
}
{% endif %}
{% if form.norm %}

{{ rms.weights() }}
var<workgroup> slice_squares: array<f32, {{ rows * slices }}>;

fn squares_of_row(m: u32) -> f32 { return {{ pairwise("slice_squares[%du + m]", 0, slices, rows) }}; }
{% endif %}
{% endblock %}

{% block weight_helpers %}
{% for name, w in form.named_weights.items() if rounding != "none" %}
{{ bytes.multiply_add(name, w.format, 0 if kernel.centres(w.format) else w.format.zero) }}
{% endfor %}
{% endblock %}

{% block builtins %}
{% if rounding == "inline" %}
    @builtin(subgroup_invocation_id) subgroup_lane: u32,
{% endif %}
{% endblock %}

{% block compute %}
{% set weight_rows, k_slices = form.weight_columns(columns), kernel.k_slices %}
    let lane = thread % {{ lanes }}u;
    let slice = thread / {{ lanes }}u;
    let k_slice = slice{{ " %% %du" % k_slices if k_slices < slices }};
{% for m in range(rows) %}
    let x_row{{ m }} = x_row(x_start(batch), x_index(min(m0 + {{ m }}u, m1 - 1u)));
    {% if form.norm %}
    var squares{{ m }} = 0.0;
    {% endif %}
{% endfor %}
{% for w, c in weight_rows %}
    let {{ w }}_row{{ c }} = {{ w }}_row({{ w }}_start(batch), min(n0 + {{ c * lanes }}u + lane, p.n - 1u));
    {% for m in range(rows) %}
    var {{ w }}_sum{{ c }}_{{ m }} = 0.0;
    {% endfor %}
{% endfor %}
{% for u in range(unroll) if ahead %}
    {% for w, c in weight_rows %}
    var {{ w }}_next{{ u }}_{{ c }} = {{ w }}_fetch({{ w }}_row{{ c }}, k0 / {{ step }}u + {{ u * k_slices }}u + k_slice);
    {% endfor %}
{% endfor %}

    // Every thread makes the same trips, as subgroup operations require. Weights past K are zero.
    for (var k = k0; k < k1; k += {{ kernel.tile_k }}u) {
{% for u in range(unroll) %}
        let i{{ u }} = k / {{ step }}u + {{ u * k_slices }}u + k_slice;
    {% for w, c in weight_rows %}
        {% if ahead %}
        let {{ w }}_raw{{ u }}_{{ c }} = {{ w }}_next{{ u }}_{{ c }};
        {{ w }}_next{{ u }}_{{ c }} = {{ w }}_fetch({{ w }}_row{{ c }}, i{{ u }} + {{ unroll * k_slices }}u);
        {% else %}
        let {{ w }}_raw{{ u }}_{{ c }} = {{ w }}_fetch({{ w }}_row{{ c }}, i{{ u }});
        {% endif %}
    {% endfor %}
    {% if step == 32 %}
        let first_quad{{ u }} = 8u * min(i{{ u }}, p.k / 32u - 1u);
    {% endif %}
    {% for m in range(rows) if rounding == "inline" %}
        var quad{{ u }}_{{ m }} = x_floats(x_load(x_row{{ m }}, first_quad{{ u }} + lane));
    {% endfor %}
    {% for m in range(rows) if form.norm %}
        squares{{ m }} += select(0.0, dot(quad{{ u }}_{{ m }}, quad{{ u }}_{{ m }}), i{{ u }} < p.k / 32u);
        quad{{ u }}_{{ m }} *= norm_weight(first_quad{{ u }} + lane);
    {% endfor %}
{% endfor %}
{% for u in range(unroll) %}
        {
    {% for w, c in weight_rows %}
        {% set format = form.named_weights[w].format %}
        {% set run = "%s_unpack(%s_raw%d_%d, %s_row%d, i%d)" % (w, w, u, c, w, c, u) %}
        {% if step == 32 %}
            let {{ w }}{{ c }} = {{ "centred(%s, %du)" % (run, format.zero) if kernel.centres(format) else run }};
        {% else %}
            let {{ w }}{{ c }} = {{ w }}_floats({{ w }}_raw{{ u }}_{{ c }});
        {% endif %}
    {% endfor %}
    {% if rounding != "none" or step == 4 %}
{{ by_whole_steps(u, weight_rows) }}
    {% elif kernel.scales_sums %}
{{ by_scaled_sums(u, weight_rows) }}
    {% else %}
{{ by_floats(u, weight_rows) }}
    {% endif %}
        }
{% endfor %}
    }
{% block more_terms %}{% endblock %}

{% for m in range(rows) if form.norm %}
    {% for distance in (1, 2, 4) %}
    squares{{ m }} += subgroupShuffleXor(squares{{ m }}, {{ distance }}u);
    {% endfor %}
    if lane == 0u { slice_squares[slice * {{ rows }}u + {{ m }}u] = squares{{ m }}; }
{% endfor %}
{% set outputs = kernel.rows_a_round * kernel.tile_n %}
{% for round in range(rows) | batch(kernel.rows_a_round) %}
    {% if not loop.first %}
    workgroupBarrier();
    {% endif %}
    {% for w in form.named_weights %}
        {% for m in round %}
            {% set first = (outputs if w == "up" else 0) + loop.index0 * kernel.tile_n %}
            {% for c in range(columns) %}
    sums[slice * {{ kernel.sum_pitch }}u + {{ first + c * lanes }}u + lane] = {{ w }}_sum{{ c }}_{{ m }};
            {% endfor %}
        {% endfor %}
    {% endfor %}
    workgroupBarrier();
    for (var i = thread; i < {{ round | length * kernel.tile_n }}u; i += {{ kernel.threads }}u) {
        var total = {{ "vec2(sum_of_slices(i), sum_of_slices(%du + i))" % outputs if form.epilogue.gated else "sum_of_slices(i)" }};
    {% if form.norm %}
        total *= norm_factor(squares_of_row({{ round[0] }}u + i / {{ kernel.tile_n }}u));
    {% endif %}
        let m = m0 + {{ round[0] }}u + i / {{ kernel.tile_n }}u;
        let n = n0 + i % {{ kernel.tile_n }}u;
        if m < m1 && n < p.n { finish(output_starts(slab), m, n, total); }
    }
{% endfor %}
{% endblock %}
