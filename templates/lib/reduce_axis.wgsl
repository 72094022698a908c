{# Reduces an axis of p.k elements, p.step apart, for each of p.count outputs. The axis is cut into parts of p.part
   elements, which go to different workgroups, and whose results lie p.out_step apart.

   p.lanes threads, a power of two, share an output. Along `rows` they are neighbours; along columns, neighbours take
   neighbouring outputs. A vector of x holds four elements of a row, or one element of each of four columns.
   Parameters: function, x (how it is accessed), rank, rows, unroll. #}
{% extends "lib/kernel.wgsl" %}
{% import "lib/elements.wgsl" as elements %}
{% import "lib/strided.wgsl" as strided %}
{% set wide = kernel.outputs == 4 %}

{% block declarations %}
{% set type, combine = function.result, function.symbol %}
{% set Total = "vec4<%s>" % type if wide else type %}
{% include "lib/functions.wgsl" %}

{{ elements.conversions() }}
{{ elements.reader("x", x) }}
var<storage, read_write> out: array<{{ type }}>;
var<workgroup> totals: array<{{ Total }}, {{ kernel.threads }}>;

{{ strided.addresses(["x", "out"], rank) }}
fn combine(a: vec4<{{ type }}>, b: vec4<{{ type }}>) -> vec4<{{ type }}> { return {{ elements.each(combine, ["a", "b"]) }}; }

fn neutral() -> vec4<{{ type }}> { return from_{{ type }}(vec4(p.neutral)); }

fn load(start: u32, k: vec4<u32>, stop: u32) -> vec4<{{ type }}> {
    let values = x_values(start + min(k, vec4(stop - 1u)) * p.step);
    return select(neutral(), vec4<{{ type }}>(values), k < vec4(stop));
}

// An axis that runs through several bindings takes a launch for each, and p.resumes in all but the first.
fn finish(at: u32, total: {{ type }}) {
    var value = total{{ " / bitcast<f32>(p.divisor)" if combine == "add_ff" }};
    if p.resumes != 0u { value = {{ combine }}(out[at], value); }
    out[at] = value;
}
{% endblock %}

{% block main %}
    let width = {{ kernel.threads }}u >> firstTrailingBit(p.lanes);
{% if rows %}
    let lane = thread & (p.lanes - 1u);
    let slot = thread >> firstTrailingBit(p.lanes);
    let lane_distance = 1u;
{% else %}
    let lane = thread >> firstTrailingBit(width);
    let slot = thread & (width - 1u);
    let lane_distance = width;
{% endif %}
    let part = group / p.tiles;
    let output = (group % p.tiles * width + slot) * {{ kernel.outputs }}u;
    let start = x_address(min(output, p.count - 1u));
    let stop = min((part + 1u) * p.part, p.k);
{% if wide %}
    let places = vec4(lane);
    let advance = p.lanes;
{% elif x and x.kind == "vector" %}
    let places = 4u * lane + vec4(0u, 1u, 2u, 3u);
    let advance = 4u * p.lanes;
{% else %}
    let places = lane + p.lanes * vec4(0u, 1u, 2u, 3u);
    let advance = 4u * p.lanes;
{% endif %}

{% block reduction %}
{% set combine = function.symbol %}
    var sums = neutral();
    for (var k = part * p.part; k < stop; k += {{ unroll }}u * advance) {
{% for j in range(unroll) %}
        let values{{ j }} = load(start, k + {{ j }}u * advance + places, stop);
{% endfor %}
{% if unroll == 4 %}
        sums = combine(sums, combine(combine(values0, values1), combine(values2, values3)));
{% else %}
        sums = combine(sums, values0);
{% endif %}
    }

{% if wide %}
    var total = sums;
{% else %}
    var total = {{ combine }}({{ combine }}(sums.x, sums.y), {{ combine }}(sums.z, sums.w));
{% endif %}
    for (var span = p.lanes / 2u; span > 0u; span /= 2u) {
        // The upper half of the lanes that are left hands over. Each slot is written once, so one barrier does.
        if lane - span < span { totals[thread] = total; }
        workgroupBarrier();
        if lane < span { total = {{ "combine" if wide else combine }}(total, totals[thread + span * lane_distance]); }
    }
    if (lane == 0u) & (output < p.count) {
{% for c in "xyzw"[:kernel.outputs] %}
        finish(out_address(output + {{ loop.index0 }}u) + part * p.out_step, total{{ "." ~ c if wide }});
{% endfor %}
    }
{% endblock %}
{% endblock %}
