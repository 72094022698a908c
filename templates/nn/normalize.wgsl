{# softmax, log_softmax, layer_norm or rms_norm along rows of p.k elements. `lanes` threads share a row, which
   they read once and hold in registers, `vectors` times four elements each.

   A row's statistics are a centre and a spread: its maximum and the sum of exp(x - maximum), or its mean and the sum
   of squared deviations. A row that is too long for the registers is cut into p.parts, and takes two launches. The
   "measure" stage stores each part's statistics, and the "apply" stage merges them.
   Parameters: function, stage, operands and out (how each is accessed), rank, lanes, vectors. #}
{% extends "lib/kernel.wgsl" %}
{% import "lib/elements.wgsl" as elements %}
{% import "lib/strided.wgsl" as strided %}
{% set exponential = function in ("softmax", "log_softmax") %}
{% set part_size = 4 * vectors * lanes %}
{% set addends = dict(operands[1:]) %}

{% block declarations %}
{% include "lib/functions.wgsl" %}

{{ elements.conversions() }}
{% for name, access in operands %}
{{ elements.reader(name, access) }}
{% endfor %}
{% if stage == "measure" %}
var<storage, read_write> statistics: array<vec2<f32>>;
{{ strided.addresses(["x"], rank) }}
{% else %}
{% if stage == "apply" %}
var<storage, read> statistics: array<vec2<f32>>;
{% endif %}
{{ elements.writer(out) }}
{{ strided.addresses(["x", "out"], rank) }}
{% endif %}
var<workgroup> exchange: array<f32, {{ kernel.threads }}>;

// The maximum starts here and not at -inf, so that a part of nothing but -inf has a spread of 0.
const LOWEST = -3.4028234e38;

{% for name, combine in (("row_sum", "add_ff"), ("row_max", "max")) %}
fn {{ name }}(thread: u32, values: vec4<f32>) -> f32 {
    var total = {{ combine }}({{ combine }}(values.x, values.y), {{ combine }}(values.z, values.w));
    {% for distance, count in kernel.levels %}
    {
        exchange[thread] = total;
        workgroupBarrier();
        let first = thread & ~{{ (count - 1) * distance }}u;
        total = exchange[first];
        {% for i in range(1, count) %}
        total = {{ combine }}(total, exchange[first + {{ i * distance }}u]);
        {% endfor %}
        workgroupBarrier();
    }
    {% endfor %}
    return total;
}

{% endfor %}
fn exp4(x: vec4<f32>) -> vec4<f32> { return {{ elements.each("exp_f", ["x"]) }}; }

fn part_length(part: u32) -> f32 { return f32(min(p.k - part * {{ part_size }}u, {{ part_size }}u)); }
{% endblock %}

{% block main %}
    let lane = thread % {{ lanes }}u;
{% if stage == "whole" %}
    let part = 0u;
    let wanted_row = group * {{ kernel.threads // lanes }}u + thread / {{ lanes }}u;
{% else %}
    // The second launch runs backwards, so it starts with what the first has left in the cache.
    let turn = {{ "group" if stage == "measure" else "p.groups - 1u - group" }};
    let part = turn % p.parts;
    let wanted_row = turn / p.parts;
{% endif %}
    let row = min(wanted_row, p.rows - 1u);
    let start = x_address(row);
{% if operands[0][1].kind == "vector" %}
    let columns = part * {{ part_size }}u + 4u * lane + vec4(0u, 1u, 2u, 3u);
{% else %}
    let columns = part * {{ part_size }}u + lane + {{ lanes }}u * vec4(0u, 1u, 2u, 3u);
{% endif %}
{% for j in range(vectors) %}
    let inside{{ j }} = columns + {{ 4 * j * lanes }}u < vec4(p.k);
    let k{{ j }} = min(columns + {{ 4 * j * lanes }}u, vec4(p.k - 1u));
    var x{{ j }} = vec4<f32>(x_values(start + k{{ j }} * p.x_step));
{% endfor %}

    var centres = vec4({{ "LOWEST" if exponential else "0.0" }});
    var spreads = vec4(0.0);
{% if stage == "apply" %}
    for (var i = lane; i < p.parts; i += {{ lanes }}u) {
        let its = statistics[row * p.parts + i];
        centres.x = {{ "max(centres.x, its.x)" if exponential else "centres.x + its.x * part_length(i)" }};
    }
    let centre = {{ "row_max(thread, centres)" if exponential else "row_sum(thread, centres) / f32(p.k)" }};
    for (var i = lane; i < p.parts; i += {{ lanes }}u) {
        let its = statistics[row * p.parts + i];
        let shift = its.x - centre;
        spreads.x += {{ "its.y * exp_f(shift)" if exponential else "its.y + shift * shift * part_length(i)" }};
    }
    {% for j in range(vectors) %}
    x{{ j }} = {{ "exp4" if function == "softmax" }}(x{{ j }} - centre);
    {% endfor %}
{% elif exponential %}
    {% for j in range(vectors) %}
    centres = max(centres, select(vec4(LOWEST), x{{ j }}, inside{{ j }}));
    {% endfor %}
    let centre = row_max(thread, centres);
    {% for j in range(vectors) %}
    x{{ j }} = {{ "exp4" if function == "softmax" }}(x{{ j }} - centre);
    spreads += select(vec4(0.0), {{ "exp4" if function != "softmax" }}(x{{ j }}), inside{{ j }});
    {% endfor %}
{% else %}
    {% if function == "layer_norm" %}
        {% for j in range(vectors) %}
    centres += select(vec4(0.0), x{{ j }}, inside{{ j }});
        {% endfor %}
    let centre = row_sum(thread, centres) / part_length(part);
    {% else %}
    let centre = 0.0;
    {% endif %}
    {% for j in range(vectors) %}
    x{{ j }} -= centre;
    spreads += select(vec4(0.0), x{{ j }} * x{{ j }}, inside{{ j }});
    {% endfor %}
{% endif %}
    let spread = row_sum(thread, spreads);

{% if stage == "measure" %}
    if thread == 0u { statistics[turn] = vec2(centre, spread); }
{% else %}
    if wanted_row >= p.rows { return; }
    {% if function == "softmax" %}
    let factor = select(nan(), 1.0 / spread, spread > 0.0);
    {% elif function == "log_softmax" %}
    let shift = log_f(spread);
    {% else %}
    let factor = inverseSqrt(spread / f32(p.k) + bitcast<f32>(p.eps));
    {% endif %}
    let out_start = out_address(row);
    {% for j in range(vectors) %}
    var y{{ j }} = x{{ j }} {{ "- shift" if function == "log_softmax" else "* factor" }};
        {% for name, operator in (("weight", "*="), ("bias", "+=")) if name in addends %}
    y{{ j }} {{ operator }} vec4<f32>({{ name }}_values(p.{{ name }}_base + k{{ j }} * p.{{ name }}_step));
        {% endfor %}
    {% endfor %}
    // Stores come last, so that no load of a weight waits behind one.
    {% for j in range(vectors) %}
    store(out_start + k{{ j }}, inside{{ j }}, to_f32(y{{ j }}));
    {% endfor %}
{% endif %}
{% endblock %}
