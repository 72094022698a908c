{# out = x at `indices` along an axis of p.length elements, p.step apart. `start` is where that axis starts in x's
   storage. This launch holds its elements p.first to p.first + p.held, and skips the others. A negative index counts
   from the end, and one out of range gives p.missing. Parameters: x (how it is accessed), rank. #}
{% extends "lib/kernel.wgsl" %}
{% import "lib/elements.wgsl" as elements %}
{% import "lib/strided.wgsl" as strided %}

{% block declarations %}
{{ elements.conversions() }}
{{ elements.reader("x", x) }}
var<storage, read> indices: array<i32>;
var<storage, read_write> out: array<u32>;

{{ strided.addresses(["start", "indices", "out"], rank) }}
{% endblock %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    let given = indices[indices_address(i)];
    let index = bitcast<u32>(given) + select(0u, p.length, given < 0);
    let at = start_address(i) + index * p.step - p.first;
    if index >= p.length {
        out[out_address(i)] = p.missing;
    } else if at < p.held {
        out[out_address(i)] = bitcast<u32>(x_values(vec4(at)).x);
    }
{% endblock %}
