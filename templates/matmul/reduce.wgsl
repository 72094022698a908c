{# Adds up the partial sums of a product that was split along K, in a fixed order, and applies its epilogue.
   A thread an output. Parameters: epilogue, batch_axes. #}
{% extends "lib/kernel.wgsl" %}
{% from "matmul/epilogue.wgsl" import output %}

{% block declarations %}
var<storage, read> partials: array<{{ "vec2<f32>" if epilogue.gated else "f32" }}>;
{{ output(epilogue, batch_axes, false) }}
{% endblock %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    let outputs = p.m * p.n;
    let first = i / outputs * p.splits * outputs + i % outputs;
    var sum = partials[first];
    for (var split = 1u; split < p.splits; split++) { sum += partials[first + split * outputs]; }
    finish(output_starts(i / outputs), i % outputs / p.n, i % p.n, {{ "sum.x, sum.y" if epilogue.gated else "sum" }});
{% endblock %}
