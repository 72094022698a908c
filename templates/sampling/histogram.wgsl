{# Round p.round of the search in threshold.wgsl. Weights are added as integers, so that their order cannot
   change the result: a part's total is 2^31. #}
{% extends "sampling/frame.wgsl" %}
{% from "sampling/logits.wgsl" import each_logit %}

{% block helpers %}
{% include "sampling/threshold.wgsl" %}
var<storage, read_write> next_histograms: array<f32>;
var<storage, read_write> next_searches: array<vec4<u32>>;
var<workgroup> counts: array<atomic<u32>, 256>;
{% endblock %}

{% block part %}
{% set bins = range(0, 256, kernel.threads) %}
{% for b in bins %}
    atomicStore(&counts[thread + {{ b }}u], 0u);
{% endfor %}
    let search = search_so_far(thread, row);
    let largest = value_of(largest_rank(thread, row));
    let coldness = filters_of(row).coldness;
    let own_largest = value_of(scans[group].x);
    let step = bitcast<f32>(scans[group].z) / 2147483648.0;
    let shift = 24u - 8u * (p.round % 4u);
{% call each_logit(kernel) %}
        let rank = rank_of(logit);
        if logit > MASKED && rank >= search.floor && ((rank ^ search.prefix) >> shift) < 256u {
            let steps = max(u32(exp((logit - own_largest) * coldness) / step + 0.5), 1u);
            atomicAdd(&counts[(rank >> shift) & 255u], select(1u, steps, p.round >= 4u));
        }
{% endcall %}
    workgroupBarrier();
    let unit = select(1.0, step * exp((own_largest - largest) * coldness), p.round >= 4u);
{% for b in bins %}
    let count{{ b }} = atomicLoad(&counts[thread + {{ b }}u]);
    next_histograms[group * 256u + thread + {{ b }}u] = select(0.0, f32(count{{ b }}) * unit, count{{ b }} != 0u);
{% endfor %}
    if thread == 0u && group % p.parts == 0u { next_searches[row] = vec4(search.floor, search.prefix, bitcast<u32>(search.wanted), 0u); }
{% endblock %}
