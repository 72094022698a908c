{# Copies rows of p.width vectors within one buffer. `pairs` holds each copy's source and target, and no row is
   both. A thread takes a vector. #}
{% extends "lib/kernel.wgsl" %}

{% block declarations %}
var<storage, read> pairs: array<vec2<u32>>;
var<storage, read_write> table: array<vec4<u32>>;
{% endblock %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    let at = pairs[i / p.width] * p.width + i % p.width;
    table[at.y] = table[at.x];
{% endblock %}
