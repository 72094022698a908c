{# Writes a Batch's table for a KVCache's next p.tokens tokens, as one chunk whose pages follow each other.
   `next` is the cache's own table. A thread takes a vector. #}
{% extends "lib/kernel.wgsl" %}

{% block declarations %}
var<storage, read> next: array<u32>;
var<storage, read_write> batch: array<vec4<u32>>;
{% endblock %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    let table = 4u * (p.tokens + 1u);
    let record = select(vec4(next[0] + i, table, 0u, 0u), vec4(0u, p.tokens, next[0], table), i == p.tokens);
    batch[i] = select(record, 4u * i - table + vec4(0u, 1u, 2u, 3u), i > p.tokens);
{% endblock %}
