{# out[m, n] = residual[m, n] + the sum over j of weights[m, j] * y[m, j, n]. A thread an output.
   Parameters: epilogue. #}
{% extends "lib/kernel.wgsl" %}
{% from "matmul/epilogue.wgsl" import output %}

{% block declarations %}
var<storage, read> y: array<f32>;
var<storage, read> weights: array<f32>;
{{ output(epilogue, 0, false) }}
{% endblock %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    let m = i / p.n;
    let n = i % p.n;
    var sum = 0.0;
    for (var pair = m * p.choices; pair < (m + 1u) * p.choices; pair++) {
        sum = fma(weights[p.weights_base + pair], y[pair * p.n + n], sum);
    }
    finish(output_starts(0u), m, n, sum);
{% endblock %}
