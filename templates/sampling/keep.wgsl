{# Copies the final state of each of a Batch's tokens to its output row, if it has one. A thread takes an element. #}
{% extends "lib/kernel.wgsl" %}

{% block declarations %}
var<storage, read> batch: array<vec4<i32>>;
var<storage, read> x: array<f32>;
var<storage, read_write> states: array<f32>;
{% endblock %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    let row = batch[i / p.width].w;
    if row >= 0 { states[u32(row) * p.pitch + i % p.width] = x[i]; }
{% endblock %}
