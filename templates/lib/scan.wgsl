{# Running sums or products along p.count lines of p.k elements. A line is cut into parts of p.part elements, which
   go to different workgroups and begin with their value in `starts`. p.lanes neighbouring threads share a part, and
   each takes eight elements in a row at a time.
   Parameters: function, x and out (how each is accessed), rank, started (there are `starts`), staged. #}
{% extends "lib/kernel.wgsl" %}
{% import "lib/elements.wgsl" as elements %}
{% import "lib/strided.wgsl" as strided %}
{% set type, combine = function.result, function.symbol %}

{% block declarations %}
{% include "lib/functions.wgsl" %}

{{ elements.conversions() }}
{{ elements.reader("x", x) }}
{% if started %}
var<storage, read> starts: array<{{ type }}>;
{% endif %}
{{ elements.writer(out) }}
var<workgroup> totals: array<{{ type }}, {{ kernel.threads }}>;
{% if staged %}
// Results change hands, so that neighbours store neighbours. The ninth word avoids bank conflicts.
var<workgroup> stage: array<{{ type }}, {{ 9 * kernel.threads }}>;
{% endif %}

{{ strided.addresses(["x", "out"], rank) }}
fn running(v: vec4<{{ type }}>) -> vec4<{{ type }}> {
    let second = {{ combine }}(v.x, v.y);
    let third = {{ combine }}(second, v.z);
    return vec4(v.x, second, third, {{ combine }}(third, v.w));
}

fn after(total: {{ type }}, v: vec4<{{ type }}>) -> vec4<{{ type }}> {
    let before = vec4(total);
    return {{ elements.each(combine, ["before", "v"]) }};
}
{% endblock %}

{% block main %}
    let lane = thread & (p.lanes - 1u);
    let part = group / p.tiles;
    let wanted_line = group % p.tiles * ({{ kernel.threads }}u >> firstTrailingBit(p.lanes)) + (thread >> firstTrailingBit(p.lanes));
    let line = min(wanted_line, p.count - 1u);
    let x_start = x_address(line);
    let out_start = out_address(line);
    let stop = min((part + 1u) * p.part, p.k);
    var carry = {{ "starts[line * p.parts + part]" if started else "bitcast<%s>(p.neutral)" % type }};

    // What is read past the end comes after all that is stored, so it needs no mask.
{% for j in range(2) %}
    var next{{ j }} = x_bits(x_start + min(part * p.part + 8u * lane + {{ 4 * j }}u + vec4(0u, 1u, 2u, 3u), vec4(stop - 1u)) * p.x_step);
{% endfor %}
    for (var k = part * p.part; k < stop; k += 8u * p.lanes) {
{% for j in range(2) %}
        let k{{ j }} = k + 8u * lane + {{ 4 * j }}u + vec4(0u, 1u, 2u, 3u);
        let values{{ j }} = vec4<{{ type }}>(from_{{ x.format.name }}(next{{ j }}));
{% endfor %}
        let own0 = running(values0);
        let own1 = after(own0.w, running(values1));
        if k + 8u * p.lanes < stop {
{% for j in range(2) %}
            next{{ j }} = x_bits(x_start + min(k{{ j }} + 8u * p.lanes, vec4(stop - 1u)) * p.x_step);
{% endfor %}
        }
        var total = own1.w;
        totals[thread] = total;
        for (var span = 1u; span < p.lanes; span *= 4u) {
            workgroupBarrier();
{% for i in (1, 2, 3) %}
            if lane >= {{ i }}u * span { total = {{ combine }}(totals[thread - {{ i }}u * span], total); }
{% endfor %}
            workgroupBarrier();
            totals[thread] = total;
        }
        workgroupBarrier();
        var before = carry;
        if lane > 0u { before = {{ combine }}(carry, totals[thread - 1u]); }
        carry = {{ combine }}(carry, totals[thread | (p.lanes - 1u)]);
{% for j in range(2) %}
        let y{{ j }} = after(before, own{{ j }});
    {% for c in "xyzw" if staged %}
        stage[9u * thread + {{ 4 * j + loop.index0 }}u] = y{{ j }}.{{ c }};
    {% endfor %}
{% endfor %}
        workgroupBarrier();
        if wanted_line < p.count {
{% for j in range(2) %}
    {% if staged %}
            let i{{ j }} = lane + p.lanes * ({{ 4 * j }}u + vec4(0u, 1u, 2u, 3u));
            let at{{ j }} = 9u * (thread - lane) + i{{ j }} + i{{ j }} / 8u;
            let moved{{ j }} = vec4({% for c in "xyzw" %}stage[at{{ j }}.{{ c }}], {% endfor %});
            store(out_start + k + i{{ j }}, k + i{{ j }} < vec4(stop), to_{{ type }}(moved{{ j }}));
    {% else %}
            store(out_start + k{{ j }} * p.out_step, k{{ j }} < vec4(stop), to_{{ type }}(y{{ j }}));
    {% endif %}
{% endfor %}
        }
    }
{% endblock %}
