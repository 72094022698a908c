{# Each part's candidate: among the tokens that the filters keep, the largest logit over the temperature, plus
   Gumbel noise. The noise depends on the seed, the position and the id alone, so a small change in the logits
   changes the draw only at a near tie. #}
{% extends "sampling/frame.wgsl" %}
{% from "sampling/logits.wgsl" import each_logit %}

{% block helpers %}
{% include "sampling/threshold.wgsl" %}
var<storage, read_write> candidates: array<vec4<u32>>;

// MurmurHash3's finalizer.
fn mixed(word: u32) -> u32 {
    let a = (word ^ (word >> 16u)) * 0x85ebca6bu;
    let b = (a ^ (a >> 13u)) * 0xc2b2ae35u;
    return b ^ (b >> 16u);
}

// The winners have a small `share`, where `log` is too coarse, and a series takes its place.
fn gumbel(bits: u32) -> f32 {
    let share = (f32(bits) + 0.5) / 4294967296.0;
    let series = share * (1.0 + share * (0.5 + share * (1.0 / 3.0 + share * 0.25)));
    return -log(select(-log(max(1.0 - share, 1e-9)), series, share < 0.03));
}
{% endblock %}

{% block part %}
    let lowest = search_so_far(thread, row).floor;
    let top = largest_rank(thread, row);
    let filters = filters_of(row);
    let draw = settings[3u * row + 1u];
    let key = vec2(mixed(draw.x + mixed(draw.z)), mixed(draw.y ^ (draw.z * 0x9e3779b9u)));
    var best = vec2(0u, NONE);
{% call each_logit(kernel) %}
        let log_weight = (logit - value_of(top)) * filters.coldness;
        if logit > MASKED && rank_of(logit) >= lowest && log_weight >= filters.log_min_p {
            best = better(best, vec2(rank_of(log_weight + gumbel(mixed(mixed(id + key.x) ^ key.y))), id));
        }
{% endcall %}
    best = all_better(thread, best);
    let greedy = filters.coldness == 0.0 || !usable(top);
    if thread == 0u { candidates[group] = select(vec4(best, 0u, 0u), scans[group], greedy); }
{% endblock %}
