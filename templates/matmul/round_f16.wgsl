{# For each row of x, the exponent that moves its largest magnitude to between 2^13 and 2^14; with `convert`,
   also the row so scaled as f16, padded with zeros to a multiple of 8. A workgroup a row.
   Parameters: x (the operand), batch_axes, convert. #}
{% extends "lib/kernel.wgsl" %}
{% import "matmul/batch.wgsl" as batch %}
{% import "matmul/operands.wgsl" as operands %}

{% block declarations %}
{% include "lib/peak.wgsl" %}
{% include "matmul/f16.wgsl" %}
{{ operands.loaders({"x": x}, kernel.threads) }}
{{ batch.starts(["x"], batch_axes) }}
var<storage, read_write> shifts: array<i32>;
{% if convert %}
var<storage, read_write> halves: array<vec4<u32>>;
{% endif %}
var<workgroup> row_peak: atomic<u32>;
{% endblock %}

{% block main %}
{{ operands.stage({"x": x}) }}
    if thread == 0u { atomicStore(&row_peak, 0u); }
    workgroupBarrier();
    let row = x_row(x_start(group / p.m), group % p.m);
    let octets = (p.k + 7u) / 8u;
    var peak = 0u;
{% if x.format.quantized %}
    for (var i = thread; i < p.k / 32u; i += {{ kernel.threads }}u) {
        let run = x_unpack(x_fetch(row, i), row, i);
    {% for j in range(8) %}
        peak = max(peak, peak_bits(x_floats(run, {{ (j >= 4) | lower }}, {{ j % 4 }}u)));
    {% endfor %}
    }
{% else %}
    for (var i = thread; i < octets; i += {{ kernel.threads }}u) {
        peak = max(peak, max(peak_bits(x_floats(x_fetch(row, 2u * i))), peak_bits(x_floats(x_fetch(row, 2u * i + 1u)))));
    }
{% endif %}
    atomicMax(&row_peak, peak);
    workgroupBarrier();
    // A row of zeros is left alone, since its blocks may still have large scales.
    peak = atomicLoad(&row_peak);
    let shift = select(min(140 - i32(peak >> 23u), 126), 0, peak == 0u);
    if thread == 0u { shifts[group] = shift; }
{% if convert %}
    let factor = power_of_two(shift);
    for (var i = thread; i < octets; i += {{ kernel.threads }}u) {
        halves[group * octets + i] =
            to_halves(x_floats(x_fetch(row, 2u * i)) * factor, x_floats(x_fetch(row, 2u * i + 1u)) * factor);
    }
{% endif %}
{% endblock %}
