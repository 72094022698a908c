{# Moves a KV cache's position on by p.tokens. #}
{% extends "lib/kernel.wgsl" %}

{% block declarations %}
var<storage, read_write> position: array<u32>;
{% endblock %}

{% block main %}
    if thread == 0u { position[0] += p.tokens; }
{% endblock %}
