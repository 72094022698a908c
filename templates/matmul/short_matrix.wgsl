{# The matmul of a few rows by quantized weights on matrix units, whose time goes into unpacking the weights.

   The `slices` subgroups take turns at the steps along K, and their sums meet at the end. Until then each works
   alone, in its own part of shared memory and without barriers, so that some unpack while others multiply or wait.
   That relies on a subgroup's stores and loads there happening in program order: see `lockstep` in families.py.

   In a step, a thread unpacks `depth` neighbouring runs of each of its weight rows. Rows are scaled into f16's range
   as in matrix.wgsl. With `inline`, x arrives as floats, and each subgroup scales and rounds its own part, which saves
   the dispatch that would do it. It takes the scale from its first step, and starts again if a later one overflows.

   Parameters: rows, tile_n, slices, depth, inline, units. #}
{% extends "matmul/frame.wgsl" %}
{% import "matmul/fragments.wgsl" as fragments %}
{% set lanes, octets, pitch = kernel.lanes, kernel.span // 8, kernel.pitch %}
{% set x_rows = range(0, rows, units.size // octets) %}
{% set tops, per_run = range(0, rows, units.m), 32 // units.k %}

{% macro load_x(step, declare) %}
{% for m in x_rows %}
    {% if inline %}
{{ declare }}x_next{{ m }} = array(x_load(x_row{{ m }}, {{ step }} * {{ 2 * octets }}u + 2u * octet), x_load(x_row{{ m }}, {{ step }} * {{ 2 * octets }}u + 2u * octet + 1u));
    {% else %}
{{ declare }}x_next{{ m }} = x[x_row{{ m }} + patch_offset(octet) + {{ step }} * {{ 8 * octets }}u];
    {% endif %}
{% endfor %}
{% endmacro %}

{% macro load_weights(weight_rows, step, declare) %}
{% for w, c in weight_rows %}
    {% for d in range(depth) %}
{{ declare }}{{ w }}_next{{ c }}_{{ d }} = {{ w }}_load({{ w }}_row{{ c }}, ({{ step }} * {{ units.size // lanes }}u + lane / {{ lanes }}u) * {{ depth }}u + {{ d }}u);
    {% endfor %}
{% endfor %}
{% endmacro %}

{% macro take_largest(m) %}
largest{{ m }} = max(largest{{ m }}, max(max_abs_bits(x_floats(x_next{{ m }}[0])), max_abs_bits(x_floats(x_next{{ m }}[1]))));
{% endmacro %}

{% block helpers %}
{{ fragments.shared_memory(kernel) }}
{% if inline %}
{% include "lib/max_abs.wgsl" %}
var<workgroup> slice_shifts: array<i32, {{ slices * rows }}>;
{% else %}
var<storage, read> x_shifts: array<i32>;
{% endif %}
{% endblock %}

{% block weight_helpers %}
{% for stage in kernel.stages %}
{{ fragments.weight_shifts(stage.name) }}
{{ fragments.storer(stage, true, checked=false) }}
{% endfor %}

// `at` is the sum's place among those that a subgroup has stored. For up, the next fragment holds it.
fn {{ form.names[0] }}_output(batch: u32, m: u32, n: u32, row: u32, at: u32) -> Sum {
{% for w in form.named_weights %}
    let {{ w }}_shift = {{ w }}_shift_of(batch, n){{ " + x_shifts[x_start(batch) + m]" if not inline }};
    var {{ w }}_sum = 0.0;
{% endfor %}
    for (var slice = 0u; slice < {{ slices }}u; slice++) {
{% for w in form.named_weights %}
        let {{ w }}_part = shared_float(slice * {{ 4 * kernel.own_vectors }}u + at + {{ loop.index0 * units.n }}u);
        {{ w }}_sum += {{ "unshifted(%s_part, %s_shift + slice_shifts[slice * %du + row])" % (w, w, rows) if inline else w ~ "_part" }};
{% endfor %}
    }
{% for w in form.named_weights if not inline %}
    {{ w }}_sum = unshifted({{ w }}_sum, {{ w }}_shift);
{% endfor %}
    return {{ "vec2(w_sum, up_sum)" if form.epilogue.gated else form.names[0] ~ "_sum" }};
}
{% endblock %}

{% block builtins %}
    @builtin(subgroup_id) slice: u32,
    @builtin(subgroup_invocation_id) lane: u32,
{% endblock %}

{% block compute %}
{% set weight_rows = form.weight_columns(tile_n // lanes) %}
    let own = slice * {{ kernel.own_vectors }}u;
    let octet = lane % {{ octets }}u;
    let row = lane / {{ octets }}u;
{% for m in x_rows %}
    let x_row{{ m }} = x_row(x_start(batch), min(m0 + row + {{ m }}u, m1 - 1u));
{% endfor %}
{% for w, c in weight_rows %}
    let {{ w }}_index{{ c }} = min(n0 + {{ c * lanes }}u + lane % {{ lanes }}u, p.n - 1u);
    let {{ w }}_row{{ c }} = {{ w }}_row({{ w }}_start(batch), {{ w }}_index{{ c }});
    let {{ w }}_factor{{ c }} = power_of_two({{ w }}_shift_of(batch, {{ w }}_index{{ c }}));
{% endfor %}
{% for w, n in kernel.columns %}
    {% for top in tops %}
    var {{ w }}_sum{{ top }}_{{ n }}: Sums;
    {% endfor %}
{% endfor %}
{% for m in x_rows if inline %}
    var largest{{ m }} = 0u;
    var shift{{ m }} = 0;
{% endfor %}
    let first = k0 / {{ kernel.span }}u + slice;
    let stop = k1 / {{ kernel.span }}u;

    for (var again = false; first < stop; again = true) {
        var step = first;
{{ load_weights(weight_rows, "step", "var ") | indent(8, true) }}
{{ load_x("step", "var ") | indent(8, true) }}
{% for w, n in kernel.columns %}
    {% for top in tops %}
        {{ w }}_sum{{ top }}_{{ n }} = Sums();
    {% endfor %}
{% endfor %}
{% for m in x_rows if inline %}
{{ take_largest(m) | indent(8, true) }}
    {% for distance in (1, 2, 4, 8) if distance < octets %}
        largest{{ m }} = max(largest{{ m }}, subgroupShuffleXor(largest{{ m }}, {{ distance }}u));
    {% endfor %}
        shift{{ m }} = clamp(127 - i32(largest{{ m }} >> 23u), -126, 126);
{% endfor %}
{% if inline %}
        var energy = 0.0;  // the sum of the scaled values' squares, which shows whether one left f16's range
{% endif %}
        loop {
{% for top in tops %}
    {% for m in x_rows if top <= m < top + units.m %}
        {% for half in range(2) if inline %}
            let scaled{{ m }}_{{ half }} = x_floats(x_next{{ m }}[{{ half }}]) * power_of_two(shift{{ m }});
            energy += dot(scaled{{ m }}_{{ half }}, scaled{{ m }}_{{ half }});
        {% endfor %}
            tile[own + (row + {{ m - top }}u) * {{ octets + 1 }}u + octet] = {{ "to_f16(scaled%d_0, scaled%d_1)" % (m, m) if inline else "x_next%d" % m }};
    {% endfor %}
    {% for j in range(kernel.span // units.k) %}
            let x{{ top }}_{{ j }} = subgroupMatrixLoad<Left, row_major>(&tile, own + {{ j * units.k // 8 }}u, {{ octets + 1 }}u);
    {% endfor %}
{% endfor %}
            // NVIDIA's compiler unrolls a loop that ends at its top or bottom, far beyond the instruction cache.
            if step >= stop { break; }
{% for w, c in weight_rows %}
    {% for d in range(depth) %}
            let {{ w }}_raw{{ c }}_{{ d }} = {{ w }}_next{{ c }}_{{ d }};
    {% endfor %}
{% endfor %}
            let run = (step * {{ units.size // lanes }}u + lane / {{ lanes }}u) * {{ depth }}u;
            step += {{ slices }}u;
            // The branch also keeps a compiler from moving these loads down to their use.
            if step < stop {
{{ load_weights(weight_rows, "step", "") | indent(16, true) }}
{{ load_x("step", "") | indent(16, true) }}
            }
{% for w, c in weight_rows %}
    {% for d in range(depth) %}
            {{ w }}_store({{ w }}_raw{{ c }}_{{ d }}, {{ w }}_row{{ c }}, run + {{ d }}u, own + lane * {{ pitch }}u, {{ w }}_factor{{ c }});
        {% for j in range(per_run) %}
            {% for n in range(0, units.size, units.n) %}
            {
                let weights = load_right(own + {{ n * pitch }}u, {{ j }}u);
                {% for top in tops %}
                    {% set sum = "%s_sum%d_%d" % (w, top, c * lanes + n % lanes) %}
                {{ sum }} = subgroupMatrixMultiplyAccumulate(x{{ top }}_{{ (n // lanes * depth + d) * per_run + j }}, weights, {{ sum }});
                {% endfor %}
            }
            {% endfor %}
        {% endfor %}
    {% endfor %}
{% endfor %}
        }
{% if inline %}
        if again || !subgroupAny(energy > 4e9) { break; }
        for (step = first; step < stop; step += {{ slices }}u) {
{{ load_x("step", "") | indent(12, true) }}
    {% for m in x_rows %}
{{ take_largest(m) | indent(12, true) }}
    {% endfor %}
        }
{% else %}
        break;
{% endif %}
    }

{% for m in x_rows if inline %}
    if octet == 0u { slice_shifts[slice * {{ rows }}u + row + {{ m }}u] = shift{{ m }}; }
{% endfor %}
    // The sums pass through shared memory two fragments at a time.
    let starts = output_starts(slab);
{% set width = [tile_n, 2 * units.n // form.weights | length] | min %}
{% set rounds = kernel.columns | batch(2) | list %}
    for (var round = 0u; round < {{ tops | length * rounds | length }}u; round++) {
        if round > 0u { workgroupBarrier(); }
{% for top in tops %}
    {% set before = loop.index0 * rounds | length %}
    {% for pair in rounds %}
        if round == {{ before + loop.index0 }}u {
        {% for w, n in pair %}
            store_sums(own + {{ loop.index0 * units.n // 4 }}u, {{ w }}_sum{{ top }}_{{ n }});
        {% endfor %}
        }
    {% endfor %}
{% endfor %}
        workgroupBarrier();
        for (var i = thread; i < {{ [rows, units.m] | min * width }}u; i += {{ kernel.threads }}u) {
            let row = round / {{ rounds | length }}u * {{ units.m }}u + i / {{ width }}u;
            let n = n0 + round % {{ rounds | length }}u * {{ width }}u + i % {{ width }}u;
            if m0 + row < m1 && n < p.n {
                finish(starts, m0 + row, n, {{ form.names[0] }}_output(batch, m0 + row, n, row, i / {{ width }}u * {{ 4 * kernel.strip_pitch }}u + i % {{ width }}u));
            }
        }
    }
{% endblock %}
