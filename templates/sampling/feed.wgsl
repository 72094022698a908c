{# The ids of a Batch's tokens. A negative one names the row of `chosen` that holds it. A thread takes a token. #}
{% extends "lib/kernel.wgsl" %}

{% block declarations %}
var<storage, read> batch: array<vec4<i32>>;
var<storage, read> chosen: array<vec4<i32>>;
var<storage, read_write> ids: array<i32>;
{% endblock %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    let id = batch[i].z;
    ids[i] = max(select(id, chosen[max(-1 - id, 0)].x, id < 0), 0);
{% endblock %}
