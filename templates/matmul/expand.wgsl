{# What each token's adapter adds to a matmul, plus the bias if there is one. A thread an output.
   Parameters: low_rank, biased. #}
{% extends "lib/kernel.wgsl" %}
{% import "matmul/low_rank.wgsl" as lora %}

{% block declarations %}
{{ lora.sum(low_rank) }}
{% if biased %}
var<storage, read> bias: array<f32>;
{% endif %}
var<storage, read_write> out: array<f32>;
{% if low_rank.ranks[1:] %}
var<storage, read_write> up_out: array<f32>;
{% endif %}
{% endblock %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    let sum = low_rank_sum(i / p.n, i % p.n);
{% if low_rank.ranks[1:] %}
    out[i] = sum.x;
    up_out[i] = sum.y;
{% else %}
    out[i] = sum{{ " + bias[i % p.n]" if biased }};
{% endif %}
{% endblock %}
