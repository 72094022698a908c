{# (residual + rms_norm(x) * weight) * p.scale, for rows of `size` elements. A workgroup takes a row.
   With `groups`, the result is only rms_norm(x) * weight, and the rows take turns at that many rows of weights.
   Parameters: size, width (the threads, a multiple of 8), groups. #}
{% extends "lib/kernel.wgsl" %}
{% set starts = range(0, size, width) %}

{% block declarations %}
var<storage, read> x: array<f32>;
var<storage, read> weight: array<f32>;
{% if not groups %}
var<storage, read> residual: array<f32>;
{% endif %}
var<storage, read_write> out: array<f32>;
var<workgroup> squares: array<f32, {{ width }}>;
var<workgroup> totals: array<f32, {{ width // 8 }}>;
{% endblock %}

{% block main %}
    let row = group * {{ size }}u;
    var sum = 0.0;
{% for start in starts %}
    let at{{ start }} = min(thread + {{ start }}u, {{ size - 1 }}u);
    let x{{ start }} = select(0.0, x[row + at{{ start }}], thread + {{ start }}u < {{ size }}u);
    {% if groups %}
    let weight{{ start }} = weight[group % {{ groups }}u * {{ size }}u + at{{ start }}];
    {% else %}
    let weight{{ start }} = weight[at{{ start }}];
    let residual{{ start }} = residual[row + at{{ start }}];
    {% endif %}
    sum = fma(x{{ start }}, x{{ start }}, sum);
{% endfor %}
    squares[thread] = sum;
    workgroupBarrier();
    if thread < {{ width // 8 }}u {
        for (var i = 1u; i < 8u; i++) { sum += squares[thread + i * {{ width // 8 }}u]; }
        totals[thread] = sum;
    }
    workgroupBarrier();
    var total = 0.0;
    for (var i = 0u; i < {{ width // 8 }}u; i++) { total += totals[i]; }
    let factor = inverseSqrt(total / {{ size }}.0 + bitcast<f32>(p.eps));
{% for start in starts %}
    if thread + {{ start }}u < {{ size }}u {
    {% if groups %}
        out[row + at{{ start }}] = x{{ start }} * factor * weight{{ start }};
    {% else %}
        out[row + at{{ start }}] = (residual{{ start }} + x{{ start }} * factor * weight{{ start }}) * bitcast<f32>(p.scale);
    {% endif %}
    }
{% endfor %}
{% endblock %}
