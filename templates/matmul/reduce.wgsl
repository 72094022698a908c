{# Adds up the partial sums of a matmul that was split along K, in a fixed order, and applies its epilogue.
   A thread an output. Parameters: epilogue, batch_axes. #}
{% extends "lib/kernel.wgsl" %}
{% from "matmul/epilogue.wgsl" import output %}

{% block declarations %}
var<storage, read> partials: array<Sum>;
{{ output(epilogue, batch_axes, false) }}
{% endblock %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    let outputs = p.m * p.n;
    let first = i / outputs * p.splits * outputs + i % outputs;
    var sum = partials[first];
    // Four loads are in flight at a time.
    for (var split = 1u; split < p.splits; split += 4u) {
{% for j in range(4) %}
        let part{{ j }} = partials[first + min(split + {{ j }}u, p.splits - 1u) * outputs];
{% endfor %}
{% for j in range(4) %}
        sum = select(sum, sum + part{{ j }}, split + {{ j }}u < p.splits);
{% endfor %}
    }
    finish(output_starts(i / outputs), i % outputs / p.n, i % p.n, sum);
{% endblock %}
