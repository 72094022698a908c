{# Rounds x to int8, with a scale and sums for each 32 values, which one thread takes. With `norm`, a workgroup
   takes a row and RMS-norms it first. Parameters: x (the operand), batch_axes, norm. #}
{% extends "lib/kernel.wgsl" %}
{% import "matmul/batch.wgsl" as batch %}
{% import "matmul/int8.wgsl" as bytes %}
{% import "matmul/norm.wgsl" as rms %}
{% import "matmul/operands.wgsl" as operands %}

{% block declarations %}
{{ bytes.rounding() }}
{{ operands.loaders({"x": x}, kernel.threads) }}
{{ batch.starts(["x"], batch_axes) }}
var<storage, read_write> bytes: array<vec4<u32>>;
var<storage, read_write> scales: array<vec2<u32>>;
{% if norm %}

{{ rms.weights() }}
{{ rms.workgroup_sum(kernel.threads) }}
{% endif %}

// Stores a run's bytes, and returns what goes in `scales`. With a norm, its factor is still to come.
fn round_run(index: u32, run: u32{{ ", squares: ptr<function, f32>" if norm }}) -> vec2<u32> {
    let row = x_row(x_start(index / p.m), index % p.m);
    var largest = 0u;
{% for j in range(8) %}
    var quad{{ j }} = x_floats(x_load(row, 8u * run + {{ j }}u));
    {% if norm %}
    *squares += dot(quad{{ j }}, quad{{ j }});
    quad{{ j }} *= norm_weight(8u * run + {{ j }}u);
    {% endif %}
    largest = max(largest, max_abs_bits(quad{{ j }}));
{% endfor %}
    let scale = scale_for(largest);
    let result = rounded(
        vec4(to_bytes(quad0, scale), to_bytes(quad1, scale), to_bytes(quad2, scale), to_bytes(quad3, scale)),
        vec4(to_bytes(quad4, scale), to_bytes(quad5, scale), to_bytes(quad6, scale), to_bytes(quad7, scale)),
        scale);
    let at = index * (p.k / 32u) + run;
    bytes[2u * at] = result.lo;
    bytes[2u * at + 1u] = result.hi;
    return vec2(bitcast<u32>(scale), bitcast<u32>(result.sums));
}
{% if norm %}

fn rescaled(entry: vec2<u32>, factor: f32) -> vec2<u32> { return vec2(bitcast<u32>(bitcast<f32>(entry.x) * factor), entry.y); }
{% endif %}
{% endblock %}

{% block main %}
    let runs = p.k / 32u;
{% if norm %}
    // A thread keeps its first entry, which in most rows is its only one.
    let start = group * runs;
    var squares = 0.0;
    var first = vec2(0u);
    for (var run = thread; run < runs; run += {{ kernel.threads }}u) {
        let entry = round_run(group, run, &squares);
        if run == thread { first = entry; } else { scales[start + run] = entry; }
    }
    let factor = norm_factor(workgroup_sum(thread, squares));
    if thread < runs { scales[start + thread] = rescaled(first, factor); }
    for (var run = thread + {{ kernel.threads }}u; run < runs; run += {{ kernel.threads }}u) {
        scales[start + run] = rescaled(scales[start + run], factor);
    }
{% else %}
    let i = group * {{ kernel.threads }}u + thread;
    if i < p.count { scales[i] = round_run(i / runs, i % runs); }
{% endif %}
{% endblock %}
