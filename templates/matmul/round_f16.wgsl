{# For each row of x, the exponent that moves its largest magnitude to between 2^13 and 2^14. With `convert`,
   also the row so scaled as f16, padded with zeros to p.padded_k. With `norm`, the row is RMS-normed first.
   A workgroup a row. Parameters: x (the operand), batch_axes, convert, norm. #}
{% extends "lib/kernel.wgsl" %}
{% import "matmul/batch.wgsl" as batch %}
{% import "matmul/norm.wgsl" as rms %}
{% import "matmul/operands.wgsl" as operands %}

{% block declarations %}
{% include "lib/max_abs.wgsl" %}
{{ operands.loaders({"x": x}, kernel.threads) }}
{{ batch.starts(["x"], batch_axes) }}
var<storage, read_write> shifts: array<i32>;
var<workgroup> row_max: atomic<u32>;
{% if convert %}
var<storage, read_write> out: array<vec4<u32>>;

{% include "matmul/f16.wgsl" %}
{% endif %}
{% if norm %}

{{ rms.weights() }}
{{ rms.workgroup_sum(kernel.threads) }}
{% endif %}
{% endblock %}

{% block main %}
{{ operands.stage({"x": x}) }}
    if thread == 0u { atomicStore(&row_max, 0u); }
    workgroupBarrier();
    let row = x_row(x_start(group / p.m), group % p.m);
    var largest = 0u;
{% if norm %}
    let last_quad = p.k / 4u - 1u;
    var squares = 0.0;
{% endif %}
{% if x.format.quantized %}
    for (var i = thread; i < p.k / 32u; i += {{ kernel.threads }}u) {
        let run = x_unpack(x_fetch(row, i), row, i);
        largest = max(largest, max_abs_bits(run.offset.xyxy));
    {% for j in range(8) %}
        largest = max(largest, max_abs_bits(x_floats(run, {{ (j >= 4) | lower }}, {{ j % 4 }}u)));
    {% endfor %}
    }
{% else %}
    for (var i = thread; 4u * i < p.k; i += {{ 4 * kernel.threads }}u) {
    {% for j in range(4) %}
        let quad{{ j }} = x_floats(x_fetch(row, i + {{ j * kernel.threads }}u));
    {% endfor %}
    {% for j in range(4) %}
        {% if norm %}
        squares += dot(quad{{ j }}, quad{{ j }});
        largest = max(largest, max_abs_bits(quad{{ j }} * norm_weight(min(i + {{ j * kernel.threads }}u, last_quad))));
        {% else %}
        largest = max(largest, max_abs_bits(quad{{ j }}));
        {% endif %}
    {% endfor %}
    }
{% endif %}
    atomicMax(&row_max, largest);
{% if norm %}
    let normalizer = norm_factor(workgroup_sum(thread, squares));
    largest = bitcast<u32>(bitcast<f32>(atomicLoad(&row_max)) * normalizer) & 0x7fffffffu;
{% else %}
    workgroupBarrier();
    largest = atomicLoad(&row_max);
{% endif %}
    // A row of zeros is left alone, since its blocks may still have large scales.
    let shift = select(min(140 - i32(largest >> 23u), 126), 0, largest == 0u);
    if thread == 0u { shifts[group] = shift; }
{% if convert %}
    let factor = power_of_two(shift);
    for (var i = thread; i < p.padded_k / 8u; i += {{ kernel.threads }}u) {
        var a = x_floats(x_fetch(row, 2u * i));
        var b = x_floats(x_fetch(row, 2u * i + 1u));
    {% if norm %}
        a = a * normalizer * norm_weight(min(2u * i, last_quad));
        b = b * normalizer * norm_weight(min(2u * i + 1u, last_quad));
    {% endif %}
        out[f16_row(group) + f16_offset(i)] = to_f16(a * factor, b * factor);
    }
{% endif %}
{% endblock %}
