{# rms_norm(y) * weight * silu(z) for each head of each token. A workgroup takes a head, and a row of `gates` starts
   with its token's z. Parameters: size (of a head). #}
{% extends "lib/kernel.wgsl" %}
{% set starts = range(0, size, kernel.threads) %}

{% block declarations %}
{% include "lib/activations.wgsl" %}
var<storage, read> y: array<f32>;
var<storage, read> gates: array<f32>;
var<storage, read> weight: array<f32>;
var<storage, read_write> out: array<f32>;
var<workgroup> squares: array<f32, {{ kernel.threads }}>;
{% endblock %}

{% block main %}
    let row = group * {{ size }}u;
    let gate_row = p.gates_base + group / p.heads * p.gates_stride + group % p.heads * {{ size }}u;
    var sum = 0.0;
{% for start in starts %}
    let at{{ start }} = min(thread + {{ start }}u, {{ size - 1 }}u);
    let y{{ start }} = select(0.0, y[row + at{{ start }}], thread + {{ start }}u < {{ size }}u);
    let gain{{ start }} = weight[at{{ start }}] * silu(gates[gate_row + at{{ start }}]);
    sum = fma(y{{ start }}, y{{ start }}, sum);
{% endfor %}
    squares[thread] = sum;
    workgroupBarrier();
    var total = 0.0;
    for (var i = 0u; i < {{ kernel.threads }}u; i++) { total += squares[i]; }
    let factor = inverseSqrt(total / {{ size }}.0 + bitcast<f32>(p.eps));
{% for start in starts %}
    if thread + {{ start }}u < {{ size }}u { out[row + at{{ start }}] = y{{ start }} * factor * gain{{ start }}; }
{% endfor %}
{% endblock %}
