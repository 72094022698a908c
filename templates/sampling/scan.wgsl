{# For each part: the rank and the id of its largest logit, and the total of its weights relative to that one.
   With p.raw, the weights are those of a temperature of 1. #}
{% extends "sampling/frame.wgsl" %}
{% from "sampling/logits.wgsl" import each_logit %}

{% block helpers %}
var<storage, read> logits: array<f32>;
var<storage, read_write> scans: array<vec4<u32>>;
{% endblock %}

{% block part %}
    var best = vec2(0u, NONE);
{% call each_logit(kernel) %}
        best = better(best, vec2(rank_of(logit), id));
{% endcall %}
    best = all_better(thread, best);
    var total = 0.0;
    if p.totals != 0u {
        let coldness = select(filters_of(row).coldness, 1.0, p.raw != 0u);
{% call each_logit(kernel) %}
        total += select(0.0, exp((logit - value_of(best.x)) * coldness), logit > MASKED);
{% endcall %}
        total = total_of(thread, total);
    }
    if thread == 0u { scans[group] = vec4(best, bitcast<u32>(total), 0u); }
{% endblock %}
