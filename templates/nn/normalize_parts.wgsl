{# nn/normalize.wgsl for a long row, which is still read only once. A workgroup keeps its part of the row in registers,
   publishes that part's statistics, and waits for those of the others, one for each lane.

   Nothing promises that another workgroup runs meanwhile. So after p.polls looks it works out what is missing
   itself, by the same instructions and so with the same bits, and then reads its own part again. #}
{% extends "nn/normalize.wgsl" %}
{% import "lib/elements.wgsl" as elements %}

{% block declarations %}
{{ super() }}
// Two words a part, each UNSET until it is published. No word depends on another, so none needs a fence.
var<storage, read_write> statistics: array<atomic<u32>>;
var<workgroup> missing: u32;
var<workgroup> last_missing: atomic<u32>;

const UNSET = 0xffffffffu;

// Each of the four calls has its own words of `exchange`, which saves a barrier.
{% for name, combine, across in (("sum", "add_ff", "subgroupAdd"), ("max", "max", "subgroupMax")) %}
fn part_{{ name }}(thread: u32, call: u32, values: vec4<f32>) -> f32 {
    let first = call * {{ lanes // subgroup }}u;
    let own = {{ across }}({{ combine }}({{ combine }}(values.x, values.y), {{ combine }}(values.z, values.w)));
    if thread % {{ subgroup }}u == 0u { exchange[first + thread / {{ subgroup }}u] = own; }
    workgroupBarrier();
    var total = exchange[first];
    {% for i in range(1, lanes // subgroup) %}
    total = {{ combine }}(total, exchange[first + {{ i }}u]);
    {% endfor %}
    return total;
}

{% endfor %}
// Which of four columns exist. A vector's do together.
fn inside(k: vec4<u32>) -> vec4<bool> { return k{{ ".xxxx" if operands[0][1].kind == "vector" }} < vec4(p.k); }
{% endblock %}

{% block main %}
    let lane = thread;
    let own = group % p.parts;
    let row = group / p.parts;
    let start = x_address(row);
    let slot = 2u * (row * p.parts + lane);
{% if operands[0][1].kind == "vector" %}
    let columns = 4u * lane + vec4(0u, 1u, 2u, 3u);
{% else %}
    let columns = lane + {{ lanes }}u * vec4(0u, 1u, 2u, 3u);
{% endif %}
{% for j in range(vectors) %}
    var x{{ j }}: vec4<f32>;
{% endfor %}
    var known = select(vec2(bitcast<u32>({{ "LOWEST" if exponential else "0.0f" }}), 0u), vec2(UNSET), lane < p.parts);
    var own_centre = 0.0;
    var part = own;
    loop {
        if thread == 0u { atomicStore(&last_missing, 0u); }
{% for j in range(vectors) %}
        let k{{ j }} = columns + part * {{ part_size }}u + {{ 4 * j * lanes }}u;
        x{{ j }} = vec4<f32>(x_values(start + min(k{{ j }}, vec4(p.k - 1u)) * p.x_step));
{% endfor %}
        var centres = vec4({{ "LOWEST" if exponential else "0.0" }});
        var spreads = vec4(0.0);
{% for j in range(vectors) %}
        let inside{{ j }} = inside(k{{ j }});
    {% if exponential %}
        centres = max(centres, x{{ j }});
    {% else %}
        centres += select(vec4(0.0), x{{ j }}, inside{{ j }});
    {% endif %}
{% endfor %}
        own_centre = {{ "part_max(thread, 0u, centres)" if exponential else "part_sum(thread, 0u, centres) / part_length(part)" }};
{% for j in range(vectors) %}
        let shifted{{ j }} = {{ "exp4" if exponential }}(x{{ j }} - own_centre);
        spreads += select(vec4(0.0), shifted{{ j }}{{ " * shifted%d" % j if not exponential }}, inside{{ j }});
    {% if function == "softmax" %}
        x{{ j }} = shifted{{ j }};
    {% endif %}
{% endfor %}
        let words = min(bitcast<vec2<u32>>(vec2(own_centre, part_sum(thread, 1u, spreads))), vec2(UNSET - 1u));
        if lane == part {
            known = words;
            atomicStore(&statistics[slot], words.x);
            atomicStore(&statistics[slot + 1u], words.y);
        }
        for (var look = 0u; (look < p.polls) & any(known == vec2(UNSET)); look++) {
            known = vec2(atomicLoad(&statistics[slot]), atomicLoad(&statistics[slot + 1u]));
        }
        if any(known == vec2(UNSET)) { atomicMax(&last_missing, lane + 1u); }
        workgroupBarrier();
        if thread == 0u { missing = atomicLoad(&last_missing); }
        let next = workgroupUniformLoad(&missing);
        if (next == 0u) & (part == own) { break; }
        part = select(next - 1u, own, next == 0u);
    }

    let its = bitcast<vec2<f32>>(known);
{% if exponential %}
    let centre = part_max(thread, 2u, vec4(its.x));
    let spread = part_sum(thread, 3u, vec4(its.y * exp_f(its.x - centre), 0.0, 0.0, 0.0));
{% else %}
    let size = select(0.0, part_length(lane), lane < p.parts);
    let centre = part_sum(thread, 2u, vec4(its.x * size, 0.0, 0.0, 0.0)) / f32(p.k);
    let gap = select(0.0, its.x - centre, lane < p.parts);
    let spread = part_sum(thread, 3u, vec4(its.y + gap * gap * size, 0.0, 0.0, 0.0));
{% endif %}
{% if function == "softmax" %}
    let factor = select(nan(), exp_f(own_centre - centre) / spread, spread > 0.0);
{% elif function == "log_softmax" %}
    let shift = log_f(spread);
{% else %}
    let factor = inverseSqrt(spread / f32(p.k) + bitcast<f32>(p.eps));
{% endif %}
    let out_start = out_address(row);
{# A few at a time, so that weights take few registers. #}
{% for few in range(vectors) | batch(4) %}
{% for j in few %}
    let wanted{{ j }} = columns + own * {{ part_size }}u + {{ 4 * j * lanes }}u;
    let k{{ j }} = min(wanted{{ j }}, vec4(p.k - 1u));
    x{{ j }} = (x{{ j }}{{ " - centre" if function != "softmax" }}) {{ "- shift" if function == "log_softmax" else "* factor" }};
    {% for name, operator in (("weight", "*="), ("bias", "+=")) if name in addends %}
    x{{ j }} {{ operator }} vec4<f32>({{ name }}_values(p.{{ name }}_base + k{{ j }} * p.{{ name }}_step));
    {% endfor %}
{% endfor %}
{% for j in few %}
    store(out_start + wanted{{ j }}, inside(wanted{{ j }}), to_f32(x{{ j }}));
{% endfor %}
{% endfor %}
{% endblock %}
