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

fn round_run(index: u32, run: u32, factor: f32) {
    let row = x_row(x_start(index / p.m), index % p.m);
    var largest = 0u;
{% for j in range(8) %}
    let quad{{ j }} = x_floats(x_load(row, 8u * run + {{ j }}u)){{ " * factor * norm_weight(8u * run + %du)" % j if norm }};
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
    scales[at] = vec2(bitcast<u32>(scale), bitcast<u32>(result.sums));
}
{% endblock %}

{% block main %}
    let runs = p.k / 32u;
{% if norm %}
    let row = x_row(x_start(group / p.m), group % p.m);
    var squares = 0.0;
    for (var i = thread; 4u * i < p.k; i += {{ 4 * kernel.threads }}u) {
    {% for j in range(4) %}
        let quad{{ j }} = x_floats(x_fetch(row, i + {{ j * kernel.threads }}u));
    {% endfor %}
        squares += dot(quad0, quad0) + dot(quad1, quad1) + dot(quad2, quad2) + dot(quad3, quad3);
    }
    let factor = norm_factor(workgroup_sum(thread, squares));
    for (var run = thread; run < runs; run += {{ kernel.threads }}u) { round_run(group, run, factor); }
{% else %}
    let i = group * {{ kernel.threads }}u + thread;
    if i < p.count { round_run(i / runs, i % runs, 1.0); }
{% endif %}
{% endblock %}
