{# Rotates the heads of x, whose first token is at position[0]. A thread takes a pair.
   Parameters: rotary (the head size), pairing. #}
{% extends "lib/kernel.wgsl" %}

{% block declarations %}
{% include "attention/turn.wgsl" %}
var<storage, read> position: array<u32>;
var<storage, read> x: array<f32>;
var<storage, read_write> out: array<f32>;
{% endblock %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    let pair = i % ROTATED_PAIRS;
    let head = i / ROTATED_PAIRS;
    let at = head * {{ rotary }}u + places(pair);
    let values = turned(vec2(x[at.x], x[at.y]), pair, position[0] + head / p.heads);
    out[at.x] = values.x;
    out[at.y] = values.y;
{% endblock %}
