{# Applies each row's mask, its edits (a repetition penalty and an added amount for some ids), and its bias. #}
{% extends "sampling/frame.wgsl" %}
{% from "sampling/logits.wgsl" import each_logit %}

{% block helpers %}
var<storage, read> logits: array<f32>;
var<storage, read> biases: array<vec2<u32>>;
var<storage, read_write> out: array<f32>;

fn allowed(mask: u32, id: u32) -> bool { return mask == 0u || ((settings[mask + id / 128u][id / 32u % 4u] >> (id % 32u)) & 1u) != 0u; }
{% endblock %}

{% block part %}
    let edits = settings[3u * row + 2u];
{% call each_logit(kernel) %}
        out[row * p.vocabulary + id] = select(MASKED, logit, allowed(edits.z, id) || rank_of(logit) == NONE);
{% endcall %}
    storageBarrier();
    for (var i = thread; i < edits.y; i += {{ kernel.threads }}u) {
        let edit = settings[edits.x + i];
        if edit.x >= ids.x && edit.x < ids.y && allowed(edits.z, edit.x) {
            let logit = logits[row * p.vocabulary + edit.x];
            let penalty = bitcast<f32>(edit.z);
            out[row * p.vocabulary + edit.x] = select(logit / penalty, logit * penalty, logit < 0.0) + bitcast<f32>(edit.y);
        }
    }
    storageBarrier();
    if edits.w == 0u { return; }
    // A bias is sorted by id, so a binary search finds this part's first entry.
    let end = edits.w + 1u + biases[edits.w].x;
    var range = vec2(edits.w + 1u, end);
    while range.x < range.y {
        let middle = (range.x + range.y) / 2u;
        range = select(vec2(range.x, middle), vec2(middle + 1u, range.y), biases[middle].x < ids.x);
    }
    for (var i = range.x + thread; i < end; i += {{ kernel.threads }}u) {
        let entry = biases[i];
        if entry.x >= ids.y { break; }
        if allowed(edits.z, entry.x) { out[row * p.vocabulary + entry.x] += bitcast<f32>(entry.y); }
    }
{% endblock %}
