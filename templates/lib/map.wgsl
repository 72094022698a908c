{# out = a + b, a * b, a as f32, a copy of a's bits, or zero, over strided views of one shape.
   A thread an element. Parameters: operation, inputs (the formats of a and b), rank. #}
{% extends "lib/kernel.wgsl" %}
{% import "lib/dense.wgsl" as dense %}
{% set names = ("a", "b")[:inputs | length] %}
{% set narrow = operation == "copy" and inputs[0].block_bytes == 2 %}

{% block declarations %}
{% for name in names %}
{{ dense.scalars(name, inputs[loop.index0]) }}
{% endfor %}
var<storage, read_write> out: array<{{ "atomic<u32>" if narrow else "u32" if operation == "copy" else "f32" }}>;
{% endblock %}

{% block main %}
    var rest = group * {{ kernel.threads }}u + thread;
    if rest >= p.count { return; }
{% for name in names + ("out",) %}
    var {{ name }}_i = p.{{ name }}_base;
{% endfor %}
{% for axis in range(rank) | reverse %}
    let i{{ axis }} = rest{% if axis %} % p.size{{ axis }};
    rest /= p.size{{ axis }}{% endif %};
    {% for name in names + ("out",) %}
    {{ name }}_i += i{{ axis }} * p.{{ name }}_stride{{ axis }};
    {% endfor %}
{% endfor %}
{% if narrow %}
    // Two threads share a word.
    atomicAnd(&out[out_i / 2u], ~(0xffffu << (out_i % 2u * 16u)));
    atomicOr(&out[out_i / 2u], a_bits(a_i) << (out_i % 2u * 16u));
{% elif operation == "copy" %}
    out[out_i] = a_bits(a_i);
{% elif operation == "zero" %}
    out[out_i] = 0.0;
{% else %}
    out[out_i] = a_at(a_i){{ {"add": " + b_at(b_i)", "multiply": " * b_at(b_i)", "convert": ""}[operation] }};
{% endif %}
{% endblock %}
