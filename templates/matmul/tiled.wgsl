{# Register tiles over shared memory. A thread keeps thread_m by thread_n sums, each its own variable.

   An f32 tile is laid out (k, row), and a thread's rows come in fours, which a compiler reads as one vector.
   An int8 tile is laid out (16 bytes along K, row), and a thread's rows are strided. Either way, neighbouring
   threads read neighbouring vectors. The next tile is fetched before this one is multiplied. With two
   `buffers`, tiles alternate between them and a step needs one barrier.

   Parameters: tile_m, tile_n, tile_k, thread_m, thread_n, buffers, int8. #}
{% extends "matmul/frame.wgsl" %}
{% import "matmul/int8.wgsl" as bytes %}
{% import "matmul/stages.wgsl" as stages %}
{% set weights = form.named_weights %}
{% set down, across = tile_m // thread_m, tile_n // thread_n %}

{% block helpers %}
{% for stage in kernel.stages %}
{% set name, format, pitch = stage.name, stage.operand.format, kernel.pitch(stage) %}
var<workgroup> {{ name }}_tile: array<{{ "vec4<u32>" if int8 else "f32" }}, {{ buffers * kernel.depth * pitch }}>;
{% if int8 %}
{% set factors = kernel.factors(stage) %}
{% for factor in factors %}
var<workgroup> {{ name }}_{{ factor | replace(".", "_") }}_tile: array<{{ "i32" if factor == "sums" else "f32" }}, {{ buffers * stage.size }}>;
{% endfor %}

fn {{ name }}_store(raw: {{ name }}_Raw, row: {{ stage.operand.row_type }}, at: vec2<u32>, chunk: u32, buffer: u32) {
    let run = {{ "raw" if name == "x" else name ~ "_unpack(raw, row, chunk)" }};
    let slot = buffer * {{ stage.chunks }}u + at.y;
    {% for half in ("lo", "hi") %}
    {% if format.zero %}
    // Subtracts the zero from each byte, with no carry between them.
    {{ name }}_tile[(2u * slot + {{ loop.index0 }}u) * {{ pitch }}u + at.x] = (run.{{ half }} + {{ (128 - format.zero) * 0x01010101 }}u) ^ vec4(0x80808080u);
    {% else %}
    {{ name }}_tile[(2u * slot + {{ loop.index0 }}u) * {{ pitch }}u + at.x] = run.{{ half }};
    {% endif %}
    {% endfor %}
    {% for factor in factors %}
    {{ name }}_{{ factor | replace(".", "_") }}_tile[slot * {{ stage.rows }}u + at.x] = run.{{ factor }};
    {% endfor %}
}

fn {{ name }}_read(slot: u32, row: u32) -> {{ "Rounded" if name == "x" else "Run" }} {
    var run = {{ "Rounded" if name == "x" else "Run" }}();
    run.lo = {{ name }}_tile[2u * slot * {{ pitch }}u + row];
    run.hi = {{ name }}_tile[(2u * slot + 1u) * {{ pitch }}u + row];
    {% for factor in factors %}
    run.{{ factor }} = {{ name }}_{{ factor | replace(".", "_") }}_tile[slot * {{ stage.rows }}u + row];
    {% endfor %}
    return run;
}

{% if name != "x" %}
{{ bytes.multiply_add(name, format, 0) }}
{% endif %}
{% else %}

fn {{ name }}_put(k: u32, row: u32, quad: vec4<f32>) {
    let place = {{ "row / 32u * 32u + row % 8u * 4u + row / 8u % 4u" if kernel.interleaves and name != "x" else "row" }};
    {% for c in "xyzw" %}
    {{ name }}_tile[(k + {{ loop.index0 }}u) * {{ pitch }}u + place] = quad.{{ c }};
    {% endfor %}
}

fn {{ name }}_store(raw: {{ name }}_Raw, row: {{ stage.operand.row_type }}, at: vec2<u32>, chunk: u32, buffer: u32) {
    let k = buffer * {{ tile_k }}u + at.y * {{ stage.chunk }}u;
    {% if format.quantized %}
    let run = {{ name }}_unpack(raw, row, chunk / 2u);
    {% for j in range(4) %}
    {{ name }}_put(k + {{ 4 * j }}u, at.x, {{ name }}_floats(run, chunk % 2u == 1u, {{ j }}u));
    {% endfor %}
    {% else %}
    {{ name }}_put(k, at.x, {{ name }}_floats(raw));
    {% endif %}
}

fn {{ name }}_read(k: u32, row: u32) -> f32 { return {{ name }}_tile[k * {{ pitch }}u + row]; }

fn {{ name }}_multiply_add(w: f32, x: f32, sum: f32) -> f32 { return fma(x, w, sum); }

{% endif %}
{% endfor %}
{% endblock %}

{% block compute %}
{% for stage in kernel.stages %}
{{ stages.places(stage, kernel.threads) }}
{% endfor %}
{% for stage, i in kernel.turns %}
    var {{ stage.name }}_raw{{ i }} = {{ stages.fetch(stage, i, "k0") }};
{% endfor %}
{% if across % 8 == 0 and down % 4 == 0 %}
    // 32 threads cover 4 by 8, with neighbours sharing a column, which takes the fewest reads of the tiles.
    let ty = {{ kernel.adjacent_m }}u * (thread / {{ 4 * across }}u * 4u + thread / 16u % 2u * 2u + thread % 2u);
    let tx = {{ kernel.adjacent_n }}u * (thread / 32u % {{ across // 8 }}u * 8u + thread / 2u % 8u);
{% else %}
    let ty = {{ kernel.adjacent_m }}u * (thread / {{ across }}u);
    let tx = {{ kernel.adjacent_n }}u * (thread % {{ across }}u);
{% endif %}
{% for i in range(thread_m) %}
    {% for w, j in form.weight_columns(thread_n) %}
    var {{ w }}_sum{{ i }}_{{ j }} = 0.0;
    {% endfor %}
{% endfor %}

    var buffer = 0u;
    for (var k = k0; k < k1; k += {{ tile_k }}u) {
{% for stage, i in kernel.turns %}
    {% set name = stage.name %}
        {{ stages.if_dealt(stage, i, kernel.threads) }}{
            {{ name }}_store({{ name }}_raw{{ i }}, {{ name }}_row{{ i }}, {{ name }}_at{{ i }}, {{ stages.chunk(stage, i, "k") }}, buffer);
            {{ name }}_raw{{ i }} = {{ stages.fetch(stage, i, "(k + %du)" % tile_k) }};
        }
{% endfor %}
        workgroupBarrier();
{% set slots = tile_k // (32 if int8 else 1) %}
{% for slot in range(slots) %}
        {
            let slot = buffer * {{ slots }}u + {{ slot }}u;
    {% for w, j in form.weight_columns(thread_n) %}
            let {{ w }}{{ j }} = {{ w }}_read(slot, tx + {{ kernel.own_columns[j] }}u);
    {% endfor %}
    {% for i in range(thread_m) %}
            let x{{ i }} = x_read(slot, ty + {{ kernel.own_rows[i] }}u);
        {% for w, j in form.weight_columns(thread_n) %}
            {{ w }}_sum{{ i }}_{{ j }} = {{ w }}_multiply_add({{ w }}{{ j }}, x{{ i }}, {{ w }}_sum{{ i }}_{{ j }});
        {% endfor %}
    {% endfor %}
        }
{% endfor %}
{% if buffers == 2 %}
        buffer ^= 1u;
{% else %}
        workgroupBarrier();
{% endif %}
    }

    let starts = output_starts(slab);
    let n = n0 + {{ "tx / 32u * 32u + tx / 4u % 8u" if kernel.interleaves else "tx" }};
{% for i in range(thread_m) %}
    if m0 + ty + {{ kernel.own_rows[i] }}u < m1 {
        let m = m0 + ty + {{ kernel.own_rows[i] }}u;
    {% for j in range(thread_n) %}
        {% set offset = kernel.own_columns[j] + 7 * (j % 4) * kernel.interleaves %}
        {% set sum = "vec2(w_sum%d_%d, up_sum%d_%d)" % (i, j, i, j) if form.epilogue.gated else "w_sum%d_%d" % (i, j) %}
        if n + {{ offset }}u < p.n { finish(starts, m, n + {{ offset }}u, {{ sum }}); }
    {% endfor %}
    }
{% endfor %}
{% endblock %}
