{# Moves the token records in a KVCache's table on by p.tokens. A thread takes a record. #}
{% extends "lib/kernel.wgsl" %}

{% block declarations %}
var<storage, read_write> batch: array<u32>;
{% endblock %}

{% block main %}
    if thread < p.count { batch[4u * thread] += p.tokens; }
{% endblock %}
