{# out = exp(x) / sum(exp(x)) along each row. #}
{% extends "nn/rows.wgsl" %}

{% block bindings %}
var<storage, read> x: array<f32>;
var<storage, read_write> out: array<f32>;
{% endblock %}

{% block main %}
    let row = p.x_base + group * p.k;
    var peak = x[row];
    for (var i = thread; i < p.k; i += {{ kernel.threads }}u) { peak = max(peak, x[row + i]); }
    peak = largest(thread, peak);
    var sum = 0.0;
    for (var i = thread; i < p.k; i += {{ kernel.threads }}u) { sum += exp(x[row + i] - peak); }
    sum = total(thread, sum);
    for (var i = thread; i < p.k; i += {{ kernel.threads }}u) {
        out[p.out_base + group * p.k + i] = exp(x[row + i] - peak) / sum;
    }
{% endblock %}
