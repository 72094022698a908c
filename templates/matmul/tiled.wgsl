{# Register tiles over workgroup memory. A thread keeps thread_m by thread_n sums, each its own variable.
   Its rows and columns are strided, so that neighbouring threads read neighbouring vectors and store
   neighbouring outputs. A tile is laid out (vector along K, row); a vector is 4 floats or 16 bytes.

   Parameters: tile_m, tile_n, tile_k, thread_m, thread_n, buffers, int8. #}
{% extends "matmul/staged.wgsl" %}
{% import "matmul/int8.wgsl" as bytes %}
{% set weights = form.named_weights %}
{% set down, across = tile_m // thread_m, tile_n // thread_n %}
{% set vectors = tile_k // (16 if int8 else 4) %}

{% block helpers %}
{% for stage in kernel.stages %}
{% set name, format, pitch = stage.name, stage.operand.format, kernel.pitch(stage) %}
var<workgroup> {{ name }}_tile: array<vec4<{{ "u32" if int8 else "f32" }}>, {{ buffers * vectors * pitch }}>;
{% if int8 %}
{% set factors = kernel.factors(stage) %}
{% for factor in factors %}
var<workgroup> {{ name }}_{{ factor | replace(".", "_") }}_tile: array<{{ "i32" if factor == "sums" else "f32" }}, {{ buffers * stage.pieces * stage.rows }}>;
{% endfor %}

fn {{ name }}_stash(raw: {{ name }}_Raw, row: {{ stage.operand.row_type }}, at: vec2<u32>, piece: u32, buffer: u32) {
    let run = {{ "raw" if name == "x" else name ~ "_unpack(raw, row, piece)" }};
    let slot = buffer * {{ stage.pieces }}u + at.y;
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
{{ bytes.product(name, format, 0) }}
{% endif %}
{% else %}

fn {{ name }}_stash(raw: {{ name }}_Raw, row: {{ stage.operand.row_type }}, at: vec2<u32>, piece: u32, buffer: u32) {
    {% if format.quantized %}
    let run = {{ name }}_unpack(raw, row, piece / 2u);
    {% for j in range(4) %}
    {{ name }}_tile[(buffer * {{ vectors }}u + 4u * at.y + {{ j }}u) * {{ pitch }}u + at.x] = {{ name }}_floats(run, piece % 2u == 1u, {{ j }}u);
    {% endfor %}
    {% else %}
    {{ name }}_tile[(buffer * {{ vectors }}u + at.y) * {{ pitch }}u + at.x] = {{ name }}_floats(raw);
    {% endif %}
}

fn {{ name }}_read(slot: u32, row: u32) -> vec4<f32> { return {{ name }}_tile[slot * {{ pitch }}u + row]; }

{% endif %}
{% endfor %}
{% endblock %}

{% block accumulators %}
    let ty = thread / {{ across }}u;
    let tx = thread % {{ across }}u;
{% for w in weights %}{% for i in range(thread_m) %}
   {% for j in range(thread_n) %} var {{ w }}_sum{{ i }}_{{ j }} = 0.0;{% endfor %}

{% endfor %}{% endfor %}
{% endblock %}

{% block multiply %}
{% set slots = tile_k // (32 if int8 else 4) %}
{% for slot in range(slots) %}
        {
            let slot = buffer * {{ slots }}u + {{ slot }}u;
    {% for w in weights %}{% for j in range(thread_n) %}
            let {{ w }}{{ j }} = {{ w }}_read(slot, tx + {{ j * across }}u);
    {% endfor %}{% endfor %}
    {% for i in range(thread_m) %}
            let x{{ i }} = x_read(slot, ty + {{ i * down }}u);
        {% if int8 %}{% for w in weights %}{% for j in range(thread_n) %}
            {{ w }}_sum{{ i }}_{{ j }} = {{ w }}_product({{ w }}{{ j }}, x{{ i }}, {{ w }}_sum{{ i }}_{{ j }});
        {% endfor %}{% endfor %}{% else %}{% for c in "xyzw" %}{% for w in weights %}{% for j in range(thread_n) %}
            {{ w }}_sum{{ i }}_{{ j }} = fma(x{{ i }}.{{ c }}, {{ w }}{{ j }}.{{ c }}, {{ w }}_sum{{ i }}_{{ j }});
        {% endfor %}{% endfor %}{% endfor %}{% endif %}
    {% endfor %}
        }
{% endfor %}
{% endblock %}

{% block store %}
{% for i in range(thread_m) %}
    if m0 + ty + {{ i * down }}u < p.m {
        let m = m0 + ty + {{ i * down }}u;
    {% for j in range(thread_n) %}
        if n0 + tx + {{ j * across }}u < p.n { finish(starts, m, n0 + tx + {{ j * across }}u{% for w in weights %}, {{ w }}_sum{{ i }}_{{ j }}{% endfor %}); }
    {% endfor %}
    }
{% endfor %}
{% endblock %}
