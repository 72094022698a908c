{# The best of a row's candidates, or the id that its settings force. A workgroup takes a row, and writes the id,
   its log-probability and the log of the total weight. The id is NONE if the logits give no token.
   Parameters: logprobs. #}
{% extends "sampling/frame.wgsl" %}

{% block helpers %}
var<storage, read> candidates: array<vec4<u32>>;
{% if logprobs %}
var<storage, read> logits: array<f32>;
var<storage, read> scans: array<vec4<u32>>;
{% endif %}
var<storage, read_write> chosen: array<vec4<u32>>;
{% endblock %}

{% block main %}
    let part = group * p.parts + min(thread, p.parts - 1u);
    let best = all_better(thread, candidates[part].xy);
    let forced = settings[3u * group + 1u].w;
    let id = select(NONE, select(best.y, forced - 1u, forced != 0u), usable(best.x));
    var logs = vec2(0.0);
{% if logprobs %}
    let scan = scans[part];
    let largest = value_of(all_better(thread, scan.xy).x);
    let share = bitcast<f32>(scan.z) * exp(value_of(scan.x) - largest);
    let log_total = log(total_of(thread, select(0.0, share, thread < p.parts && scan.z != 0u)));
    logs = vec2(logits[group * p.vocabulary + min(id, p.vocabulary - 1u)] - largest - log_total, largest + log_total);
{% endif %}
    if thread == 0u { chosen[group] = vec4(id, bitcast<vec2<u32>>(logs), 0u); }
{% endblock %}
