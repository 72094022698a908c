{# Chooses each token's p.choices best experts, the best first and the lower id among equals, and their weights.
   A workgroup a token. Parameters: scoring (softmax or sigmoid), normalize, biased, capacity, scaled, grouped,
   padded (the rows are those of a `batch`, as in model_ops/batch.py, and its padding gets ids of -1).

   With `grouped`, the experts form p.runs equal runs, and only those in the p.kept_runs best can be chosen. A run
   counts as the sum of its two best biased scores. #}
{% extends "lib/kernel.wgsl" %}
{% set threads = kernel.threads %}

{# A loop over the experts, padded to 16 so that as many loads are in flight. The caller gets each one's number. #}
{% macro each_expert() %}
for (var first = 0u; first < p.experts; first += 16u) {
{% for i in range(16) %}
    {{ caller("first + %du" % i) | trim }}
{% endfor %}
}
{% endmacro %}

{% block declarations %}
{% include "lib/activations.wgsl" %}

var<storage, read> logits: array<f32>;
{% if biased %}
var<storage, read> bias: array<f32>;
{% endif %}
{% if padded %}
var<storage, read> batch: array<vec4<u32>>;
{% endif %}
var<storage, read_write> ids: array<u32>;
var<storage, read_write> weights: array<f32>;

var<workgroup> keys: array<u32, {{ capacity }}>;
var<workgroup> scores: array<f32, {{ capacity }}>;
var<workgroup> chosen: array<u32, {{ capacity }}>;

// Unsigned integers in the order of the floats, with NaN highest so that it is chosen and shows.
fn key_of(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    let size = bits & 0x7fffffffu;
    return select(0x80000000u + size, 0x80000000u - size, bits != size && size <= 0x7f800000u);
}

fn value_of(key: u32) -> f32 { return bitcast<f32>(select(0u - key, key - 0x80000000u, key >= 0x80000000u)); }

fn sum_of_scores() -> f32 {
    var sum = 0.0;
{% filter indent(4, true) %}
{% call(expert) each_expert() %}sum += scores[{{ expert }}];{% endcall %}
{% endfilter %}
    return sum;
}
{% endblock %}

{% block main %}
{% if padded %}
    if batch[group].y == 0u {  // padding has no block table
        for (var i = thread; i < p.choices; i += {{ threads }}u) { ids[p.ids_base + group * p.choices + i] = 0xffffffffu; }
        return;
    }
{% endif %}
    let row = p.logits_base + group * p.experts;
    for (var expert = thread; expert < {{ capacity }}u; expert += {{ threads }}u) {
        keys[expert] = select(0u, key_of(logits[row + min(expert, p.experts - 1u)]), expert < p.experts);
        scores[expert] = 0.0;
    }
{% if scoring == "softmax" %}
    workgroupBarrier();
    var largest = 0u;
{% filter indent(4, true) %}
{% call(expert) each_expert() %}largest = max(largest, keys[{{ expert }}]);{% endcall %}
{% endfilter %}
{% endif %}
    for (var expert = thread; expert < p.experts; expert += {{ threads }}u) {
        let logit = value_of(keys[expert]);
        let score = {{ "exp(logit - value_of(largest))" if scoring == "softmax" else "sigmoid(logit)" }};
        scores[expert] = select(score, logit, keys[expert] > 0xff800000u);  // some drivers' `exp` loses a NaN
    }
    workgroupBarrier();
    let divisor = {{ "sum_of_scores()" if scoring == "softmax" and (biased or not normalize) else "1.0" }};
{% if biased %}
    for (var expert = thread; expert < p.experts; expert += {{ threads }}u) {
        keys[expert] = key_of(scores[expert] / divisor + bias[p.bias_base + expert]);
    }
    workgroupBarrier();
{% endif %}
{% if grouped %}
    let size = p.experts / p.runs;
    for (var run = thread; run < p.runs; run += {{ threads }}u) {
        var best = vec2(0u);
        for (var i = run * size; i < (run + 1u) * size; i++) { best = vec2(max(best.x, keys[i]), max(best.y, min(best.x, keys[i]))); }
        chosen[run] = key_of(value_of(best.x) + value_of(best.y));
    }
    workgroupBarrier();
    for (var expert = thread; expert < p.experts; expert += {{ threads }}u) {
        let run = expert / size;
        var rank = 0u;
        for (var other = 0u; other < p.runs; other++) { rank += u32(chosen[other] > chosen[run] - u32(other < run)); }
        if rank >= p.kept_runs { keys[expert] = 1u; }  // below that of any float
    }
    workgroupBarrier();
{% endif %}

    for (var expert = thread; expert < p.experts; expert += {{ threads }}u) {
        let key = keys[expert];
        var rank = 0u;
{% filter indent(8, true) %}
{% call(other) each_expert() %}rank += u32(keys[{{ other }}] > key - u32({{ other }} < expert));{% endcall %}
{% endfilter %}
        chosen[rank] = expert;
    }
    workgroupBarrier();

{% if normalize %}
    var total = 1e-30;
    for (var i = 0u; i < p.choices; i++) { total += scores[chosen[i]]; }
{% else %}
    let total = divisor;
{% endif %}
    for (var i = thread; i < p.choices; i += {{ threads }}u) {
        ids[p.ids_base + group * p.choices + i] = chosen[i];
        weights[p.weights_base + group * p.choices + i] = scores[chosen[i]] / total{{ " * bitcast<f32>(p.scale)" if scaled }};
    }
{% endblock %}
