{# Merges the parts of an attention that was split over the context. A workgroup takes a head of a token, and a
   thread an element. Each part holds its sums, then its largest score and its total weight.
   Parameters: heads (their size and type), keys (in a tile of attention.wgsl). #}
{% extends "lib/kernel.wgsl" %}
{% set pitch = heads.padded + 4 %}

{% block declarations %}
var<storage, read> position: array<u32>;
var<storage, read> partials: array<f32>;
var<storage, read_write> out: array<f32>;
var<workgroup> parts: array<vec2<f32>, {{ kernel.threads }}>;
{% endblock %}

{% block main %}
    let used = min((position[0] + group / p.heads) / {{ keys }}u + 1u, p.splits);
    let start = group * p.splits * {{ pitch }}u;
    if thread < used {
        let at = start + thread * {{ pitch }}u + {{ heads.padded }}u;
        parts[thread] = vec2(partials[at], partials[at + 1u]);
    }
    workgroupBarrier();
    var peak = parts[0].x;
    for (var part = 1u; part < used; part++) { peak = max(peak, parts[part].x); }
    for (var i = thread; i < {{ heads.size }}u; i += {{ kernel.threads }}u) {
        var sums = vec2(0.0);
        for (var first = 0u; first < used; first += 8u) {
{% for u in range(8) %}
            let part{{ u }} = min(first + {{ u }}u, used - 1u);
            let sum{{ u }} = partials[start + part{{ u }} * {{ pitch }}u + i];
{% endfor %}
{% for u in range(8) %}
            sums += select(vec2(0.0), exp(parts[part{{ u }}].x - peak) * vec2(sum{{ u }}, parts[part{{ u }}].y), first + {{ u }}u < used);
{% endfor %}
        }
        out[group * {{ heads.size }}u + i] = sums.x / sums.y;
    }
{% endblock %}
