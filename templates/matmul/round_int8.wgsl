{# Rounds x to int8, with a scale and sums for each 32 values. A thread a run.
   Parameters: x (the operand), batch_axes. #}
{% extends "lib/kernel.wgsl" %}
{% import "matmul/batch.wgsl" as batch %}
{% import "matmul/int8.wgsl" as bytes %}
{% import "matmul/operands.wgsl" as operands %}

{% block declarations %}
{{ bytes.rounding() }}
{{ operands.loaders({"x": x}, kernel.threads) }}
{{ batch.starts(["x"], batch_axes) }}
var<storage, read_write> bytes: array<vec4<u32>>;
var<storage, read_write> scales: array<vec2<u32>>;
{% endblock %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    let index = i / (p.k / 32u);
    let row = x_row(x_start(index / p.m), index % p.m);
    var peak = 0u;
{% for j in range(8) %}
    let quad{{ j }} = x_floats(x_load(row, i % (p.k / 32u) * 8u + {{ j }}u));
    peak = max(peak, peak_bits(quad{{ j }}));
{% endfor %}
    let scale = scale_for(peak);
    let run = rounded(
        vec4(to_bytes(quad0, scale), to_bytes(quad1, scale), to_bytes(quad2, scale), to_bytes(quad3, scale)),
        vec4(to_bytes(quad4, scale), to_bytes(quad5, scale), to_bytes(quad6, scale), to_bytes(quad7, scale)),
        scale);
    bytes[2u * i] = run.lo;
    bytes[2u * i + 1u] = run.hi;
    scales[i] = vec2(bitcast<u32>(scale), bitcast<u32>(run.sums));
{% endblock %}
