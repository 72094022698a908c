{# Copies the experts that admit_experts.wgsl has just admitted from host memory into their slots.

   Sizes count vectors of 16 bytes. An expert has p.count, and a thread copies one of each. `stored` and
   `cached` are one shard each: they hold the part of their tensor from p.*_start to p.*_stop, after a header. #}
{% extends "lib/kernel.wgsl" %}

{% block declarations %}
var<storage, read> state: array<u32>;
var<storage, read> stored: array<vec4<u32>>;
var<storage, read_write> cached: array<vec4<u32>>;
{% endblock %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    for (var arrival = 0u; arrival < state[2]; arrival++) {
        let slot = state[p.admitted + arrival];
        let from_here = (state[p.expert_of + slot] - 1u) * p.count + i;
        let to_here = slot * p.count + i;
        if from_here >= p.stored_start && from_here < p.stored_stop && to_here >= p.cached_start && to_here < p.cached_stop {
            cached[p.header + to_here - p.cached_start] = stored[p.header + from_here - p.stored_start];
        }
    }
{% endblock %}
