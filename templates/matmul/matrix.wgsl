{# The matmul on matrix units, with f32 sums.

   With f16 fragments, each row of x and of the weights is multiplied by its own power of two, which puts its
   largest value near the top of f16's range; the epilogue undoes both. f32 fragments need no such thing.
   With i8 fragments the sums are integers, and both operands come from rotate.wgsl with a scale for each row.

   Shared memory holds the rows of x's tile and then of the weights', each padded by one 16-byte vector. The
   subgroups form a grid of groups_m by groups_n by groups_k. Tiles are loaded into registers `prefetch` at a
   time, while as many are multiplied: on NVIDIA, a thread that waits for one such load waits for all. With
   two `buffers`, tiles alternate between them and a step needs one barrier.

   Parameters: tile_m, tile_n, tile_k, groups_m, groups_n, groups_k, buffers, prefetch, units, prepared, quads. #}
{% extends "matmul/frame.wgsl" %}
{% import "matmul/fragments.wgsl" as fragments %}
{% import "matmul/stages.wgsl" as stages %}
{% set threads, pitch = kernel.threads, kernel.pitch %}
{% set Value, each = ("vec4<f32>", 4) if quads else ("f32", 1) %}
{% set same_columns = kernel.stores * threads % (tile_n // each) == 0 %}{# in each of a thread's trips of stores #}
{% set shifted = units.dtype == "f16" %}

{# Loads `prefetch` tiles, the first of them `ahead` tiles after k. #}
{% macro fetch_tiles(kernel, ahead) %}
{% for step in range(prefetch) %}
    {% set start = "(k + %du)" % ((ahead + step) * tile_k) %}
    {% set start = "min(%s, last_k)" % start if step else start %}
    {% for stage, i in kernel.turns %}
    {{ stages.if_dealt(stage, i, threads) }}{ {{ stage.name }}_next{{ i }}_{{ step }} = {{ stages.fetch(stage, i, start) }}; }
    {% endfor %}
{% endfor %}
{% endmacro %}

{% macro staging(stage) %}
{% if shifted and stage.name == "x" %}
var<storage, read> x_shifts: array<i32>;
{% elif shifted %}
{{ fragments.weight_shifts(stage.name) }}
{% elif units.dtype == "i8" %}
var<storage, read> {{ stage.name }}_scales: array<f32>;
{% endif %}

{{ fragments.storer(stage, shifted, kernel.slots_a_vector) }}
{% endmacro %}

{% block helpers %}
{{ fragments.shared_memory(kernel) }}
{{ staging(kernel.stages[0]) }}

// The finished sum at a place in the strip of outputs that is in shared memory, or the four from there on.
fn strip_sum(row: u32, column: u32) -> {{ Value }} {
    var sum = {{ Value }}();
{% for part in range(groups_k) %}
    {% set start = "(row + %du) * %du" % (part * kernel.strip_rows, kernel.strip_pitch) %}
    sum {{ "+=" if part else "=" }} {{ "shared_quad(%s + column / 4u)" % start if quads else "shared_float(4u * %s + column)" % start }};
{% endfor %}
    return sum;
}
{% endblock %}

{% block weight_helpers %}
{% for stage in kernel.stages[1:] %}
{{ staging(stage) }}
{% endfor %}

fn {{ form.names[0] }}_output(batch: u32, m: u32, n: u32, row: u32, column: u32) -> {{ "array<vec4<f32>, 2>" if quads and form.epilogue.gated else Value if quads else "Sum" }} {
{% for w in form.named_weights %}
    var {{ w }}_sum = strip_sum(row, {{ loop.index0 * tile_n }}u + column);
    {% for c in ((".x", ".y", ".z", ".w") if quads else ("",)) %}
        {% if shifted %}
    {{ w }}_sum{{ c }} = unshifted({{ w }}_sum{{ c }}, x_shifts[x_start(batch) + x_index(m)] + {{ w }}_shift_of(batch, n + {{ loop.index0 }}u));
        {% elif units.dtype == "i8" %}
    {{ w }}_sum{{ c }} = {{ w }}_sum{{ c }} * {{ w }}_scales[n + {{ loop.index0 }}u] * x_scales[m];
        {% endif %}
    {% endfor %}
{% endfor %}
    return {{ ("array" if quads else "vec2") ~ "(w_sum, up_sum)" if form.epilogue.gated else form.names[0] ~ "_sum" }};
}
{% endblock %}

{% block builtins %}
    @builtin(subgroup_id) subgroup_id: u32,
{% endblock %}

{% block compute %}
{% for stage in kernel.stages %}
{{ stages.places(stage, threads) }}
{% endfor %}
{% for stage, i in kernel.turns %}
    {% for step in range(prefetch) %}
    var {{ stage.name }}_next{{ i }}_{{ step }}: {{ stage.raw_type }};
    {% endfor %}
    {% if shifted and stage.name != "x" %}
    let {{ stage.name }}_factor{{ i }} = power_of_two({{ stage.name }}_shift_of(batch, {{ stage.name }}_index{{ i }}));
    {% else %}
    let {{ stage.name }}_factor{{ i }} = 1.0;
    {% endif %}
{% endfor %}

    // A driver that picks subgroups smaller than its largest gives more of them; the extra ones repeat work.
    let subgroup = subgroup_id % {{ kernel.subgroups }}u;
    let first_n = subgroup % {{ groups_n }}u * {{ tile_n // groups_n }}u;
    let first_m = subgroup / {{ groups_n }}u % {{ groups_m }}u * {{ units.m }}u;
    let part = subgroup / {{ groups_n * groups_m }}u;
    let first_k = part * {{ (pitch - 1) // groups_k }}u;
{% for i in range(kernel.down) %}
    {% for column in kernel.columns %}
    var sum{{ i }}_{{ column }} = Sums();
    {% endfor %}
{% endfor %}

    let last_k = (k1 - 1u) / {{ tile_k }}u * {{ tile_k }}u;
    var buffer = 0u;
    var k = k0;
{{ fetch_tiles(kernel, 0) }}
    loop {
{% for stage, i in kernel.turns %}
    {% for step in range(prefetch) %}
        let {{ stage.name }}_raw{{ i }}_{{ step }} = {{ stage.name }}_next{{ i }}_{{ step }};
    {% endfor %}
{% endfor %}
{% for step in range(prefetch) %}
    {% for stage, i in kernel.turns %}
        {% set name = stage.name %}
        {{ stages.if_dealt(stage, i, threads) }}{
            let at = buffer + ({{ kernel.first_row(stage) }}u + {{ name }}_at{{ i }}.x) * {{ pitch }}u + {{ name }}_at{{ i }}.y * {{ stage.chunk // kernel.vector }}u;
            {{ name }}_store({{ name }}_raw{{ i }}_{{ step }}, {{ name }}_row{{ i }}, {{ stages.chunk(stage, i, "k") }}, at, {{ name }}_factor{{ i }});
        }
    {% endfor %}
    {% if loop.first %}
        // The branch also keeps a compiler from moving these loads down to their use.
        if k + {{ prefetch * tile_k }}u < k1 {
{{ fetch_tiles(kernel, prefetch) | indent(8, true) }}
        }
    {% endif %}
        workgroupBarrier();
    {% for along in range(kernel.steps_along_k) %}
        {
            let at = buffer + first_k;
        {% for column in kernel.columns %}
            let w{{ column }} = load_right(at + (first_n + {{ tile_m + column }}u) * {{ pitch }}u, {{ along }}u);
        {% endfor %}
        {% for i in range(kernel.down) %}
            let x{{ i }} = load_left(at + (first_m + {{ i * kernel.strip_rows }}u) * {{ pitch }}u, {{ along }}u);
            {% for column in kernel.columns %}
            sum{{ i }}_{{ column }} = subgroupMatrixMultiplyAccumulate(x{{ i }}, w{{ column }}, sum{{ i }}_{{ column }});
            {% endfor %}
        {% endfor %}
        }
    {% endfor %}
        k += {{ tile_k }}u;
        if k >= k1 { break; }
    {% if buffers == 2 %}
        buffer ^= {{ kernel.buffer_vectors }}u;
    {% else %}
        workgroupBarrier();
    {% endif %}
{% endfor %}
    }

    // Which thread holds which sum is the driver's secret, so they pass through shared memory, a strip of
    // rows at a time.
    let starts = output_starts(slab);
    let corner = (part * {{ kernel.strip_rows }}u + first_m) * {{ kernel.strip_pitch }}u + first_n / 4u;
    for (var top = 0u; top < min(m1 - m0, {{ tile_m }}u); top += {{ kernel.strip_rows }}u) {
        workgroupBarrier();
{% for i in range(kernel.down) %}
        if top == {{ i * kernel.strip_rows }}u {
    {% for column in kernel.columns %}
            store_sums(corner + {{ column // 4 }}u, sum{{ i }}_{{ column }});
    {% endfor %}
        }
{% endfor %}
        workgroupBarrier();
        for (var first = thread; first < {{ kernel.strip_rows * tile_n // each }}u; first += {{ kernel.stores * threads }}u) {
            // All the loads come before the stores, so that they are in flight together.
{% for j in range(kernel.stores) %}
            let at{{ j }} = vec2((first + {{ j * threads }}u) / {{ tile_n // each }}u, ({{ "thread" if same_columns else "first" }} + {{ j * threads }}u) % {{ tile_n // each }}u * {{ each }}u);
            let place{{ j }} = vec2(m0 + top, n0) + at{{ j }};
            let inside{{ j }} = min(place{{ j }}, vec2(min(m1, m0 + top + {{ kernel.strip_rows }}u) - 1u, p.n - {{ each }}u));
            let value{{ j }} = result(starts, inside{{ j }}.x, inside{{ j }}.y, {{ form.names[0] }}_output(batch, inside{{ j }}.x, inside{{ j }}.y, inside{{ j }}.x - m0 - top, at{{ j }}.y));
{% endfor %}
{% for j in range(kernel.stores) %}
            if all(place{{ j }} == inside{{ j }}) { store(starts, place{{ j }}.x, place{{ j }}.y, value{{ j }}); }
{% endfor %}
        }
    }
{% endblock %}
