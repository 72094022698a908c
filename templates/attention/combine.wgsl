{# Merges the parts of an attention that was split over the keys. A thread takes four elements of a row.
   Parameters: form. #}
{% extends "lib/kernel.wgsl" %}
{% set split = false %}

{% block declarations %}
var<storage, read> partials: array<vec4<f32>>;
{% include "attention/output.wgsl" %}
{% endblock %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    let row = i / QUADS;
    var sums = vec4(0.0);
    var stats = vec2(-3e38, 0.0);
    for (var first = 0u; first < p.splits; first += {{ kernel.unroll }}u) {
        var largest = stats.x;
{% for u in range(kernel.unroll) %}
        let start{{ u }} = (row * p.splits + min(first + {{ u }}u, p.splits - 1u)) * (QUADS + 1u);
        let sums{{ u }} = partials[start{{ u }} + i % QUADS];
        let stats{{ u }} = partials[start{{ u }} + QUADS].xy;
        largest = max(largest, stats{{ u }}.x);
{% endfor %}
        let fade = exp2(stats.x - largest);
        sums *= fade;
        stats = vec2(largest, stats.y * fade);
{% for u in range(kernel.unroll) %}
        let fade{{ u }} = exp2(stats{{ u }}.x - largest);
        sums += select(vec4(0.0), fade{{ u }} * sums{{ u }}, first + {{ u }}u < p.splits);
        stats.y += select(0.0, fade{{ u }} * stats{{ u }}.y, first + {{ u }}u < p.splits);
{% endfor %}
    }
    store_quad(row / p.heads, row % p.heads, 0u, i % QUADS, sums, stats);
{% endblock %}
