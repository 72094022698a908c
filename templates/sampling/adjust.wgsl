{# Applies each row's mask, and its edits: a repetition penalty and an added amount for some ids. #}
{% extends "sampling/frame.wgsl" %}
{% from "sampling/logits.wgsl" import each_logit %}

{% block helpers %}
var<storage, read> logits: array<f32>;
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
{% endblock %}
