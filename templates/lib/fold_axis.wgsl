{# The reductions that keep more than one number as they go, over the grid of lib/reduce_axis.wgsl. A State has four
   words. `taken` adds a trip's elements to one, `merged` joins two, and `result` ends it. Launches hand on States.
   Element c of a trip's quad j has the place `place + j * strides.x + c * strides.y`.

   Parameters: fold, x (how it is accessed, or none if it holds States), last (it writes results), rank, rows, unroll. #}
{% extends "lib/reduce_axis.wgsl" %}
{% import "lib/elements.wgsl" as elements %}
{% import "lib/strided.wgsl" as strided %}
{% set type = x.type if x else "f32" %}
{% set quads = range((unroll + kernel.outputs - 1) // kernel.outputs) %}

{% block declarations %}
alias State = vec4<u32>;
alias Values = array<vec4<{{ type }}>, {{ quads | length }}>;
alias Inside = array<vec4<bool>, {{ quads | length }}>;

{% if x %}
{{ elements.conversions() }}
{{ elements.reader("x", x) }}
{% else %}
var<storage, read> x: array<State>;
{% endif %}
var<storage, read_write> out: array<{{ "u32" if last else "State" }}>;
var<workgroup> states: array<State, {{ kernel.threads }}>;

{{ strided.addresses(["x", "out"], rank) }}
{% if fold in ("argmax", "argmin") %}
{% include "nn/float_rank.wgsl" %}

// The best rank, and the complement of its first place, so that both are maxima and zeros are an empty State.
// What is not inside repeats an earlier element.
fn taken(state: State, values: Values, inside: Inside, place: u32, strides: vec2<u32>) -> State {
    {% for j in quads %}
    let bits{{ j }} = bitcast<vec4<u32>>(values[{{ j }}]);
        {% if type == "i32" %}
    let ranks{{ j }} = bits{{ j }} ^ vec4({{ "0x80000000u" if fold == "argmax" else "0x7fffffffu" }});
        {% else %}
    let ranks{{ j }} = vec4({% for c in "xyzw" %}rank(bits{{ j }}.{{ c }}{{ " ^ 0x80000000u" if fold == "argmin" }}), {% endfor %});
        {% endif %}
    {% endfor %}
    var best = 0u;
    {% for j in quads %}
    best = max(max(max(max(best, ranks{{ j }}.x), ranks{{ j }}.y), ranks{{ j }}.z), ranks{{ j }}.w);
    {% endfor %}
    let better = (best > state.x) | (state.y == 0u);
    {% if rows and x and x.kind != "vector" %}
    if !better { return state; }
    {% endif %}
    var first = 0u;
    {% for i in range(4 * quads | length) | reverse %}
    first = select(first, {{ i }}u, ranks{{ i // 4 }}.{{ "xyzw"[i % 4] }} == best);
    {% endfor %}
    let found = State(best, ~(place + first / 4u * strides.x + first % 4u * strides.y), 0u, 0u);
    return select(state, found, better);
}

fn merged(a: State, b: State) -> State { return select(a, b, (b.x > a.x) | ((b.x == a.x) & (b.y > a.y))); }

fn result(state: State) -> u32 { return ~state.y; }
{% elif fold in ("var", "std") %}
// Welford's count, mean and sum of squared deviations. The mean is in two parts, the first element and the rest,
// so that values far from zero keep their digits.
fn taken(state: State, values: Values, inside: Inside, place: u32, strides: vec2<u32>) -> State {
    let s = bitcast<vec4<f32>>(state);
    let first = select(s.y, f32(values[0].x), state.x == 0u);
    var counts = vec4(0.0);
    var sums = vec4(0.0);
    {% for j in quads %}
    let deviations{{ j }} = select(vec4(0.0), (vec4<f32>(values[{{ j }}]) - first) - s.z, inside[{{ j }}]);
    counts {{ "+" if j }}= vec4<f32>(inside[{{ j }}]);
    sums {{ "+" if j }}= deviations{{ j }};
    {% endfor %}
    let count = s.x + dot(counts, vec4(1.0));
    let shift = dot(sums, vec4(1.0)) / count;
    var squares = s.w;
    {% for j in quads %}
    squares += dot(deviations{{ j }}, deviations{{ j }} - shift);
    {% endfor %}
    let next = vec4(count, first, s.z + shift, squares);
    return select(state, bitcast<State>(next), inside[0].x);
}

fn merged(left: State, right: State) -> State {
    let a = bitcast<vec4<f32>>(left);
    let b = bitcast<vec4<f32>>(right);
    let gap = (b.y - a.y) + (b.z - a.z);
    let shift = gap * (b.x / (a.x + b.x));
    let both = bitcast<State>(vec4(a.x + b.x, a.y, a.z + shift, a.w + b.w + gap * shift * a.x));
    return select(select(both, left, right.x == 0u), right, left.x == 0u);
}

fn result(state: State) -> u32 {
    let variance = bitcast<f32>(state.w) / bitcast<f32>(p.divisor);
    return bitcast<u32>({{ "sqrt" if fold == "std" }}(variance));
}
{% else %}
// A count of the elements that are zero, for `all`, and else of the others.
fn taken(state: State, values: Values, inside: Inside, place: u32, strides: vec2<u32>) -> State {
    var counts = vec4(0u);
    {% for j in quads %}
    let zero{{ j }} = (bitcast<vec4<u32>>(values[{{ j }}]){{ " << vec4(1u)" if type == "f32" }}) == vec4(0u);
    counts += vec4<u32>(inside[{{ j }}] & {{ "!" if fold != "all" }}zero{{ j }});
    {% endfor %}
    return State(state.x + dot(counts, vec4(1u)), 0u, 0u, 0u);
}

fn merged(a: State, b: State) -> State { return State(a.x + b.x, 0u, 0u, 0u); }

fn result(state: State) -> u32 { return u32(state.x{{ {"any": " != 0u", "all": " == 0u"}.get(fold, "") }}); }
{% endif %}
{% endblock %}

{% block reduction %}
{% for i in range(kernel.outputs) %}
    var state{{ i }} = State();
{% endfor %}
    for (var k = part * p.part; k < stop; k += {{ unroll }}u * advance) {
{% for j in range(unroll) %}
        let k{{ j }} = k + {{ j }}u * advance + places;
        let at{{ j }} = start + min(k{{ j }}, vec4(stop - 1u)) * p.step;
    {% if x %}
        let values{{ j }} = x_values(at{{ j }});
    {% endif %}
{% endfor %}
{% if kernel.outputs == 4 %}
        let inside = Inside({% for j in quads %}vec4({% for i in range(4 * j, 4 * j + 4) %}{{ "k%d.x < stop" % i if i < unroll else "false" }}, {% endfor %}), {% endfor %});
    {% for c in "xyzw" %}
        let column_{{ c }} = Values({% for j in quads %}vec4({% for i in range(4 * j, 4 * j + 4) %}values{{ [i, unroll - 1] | min }}.{{ c }}, {% endfor %}), {% endfor %});
        state{{ loop.index0 }} = taken(state{{ loop.index0 }}, column_{{ c }}, inside, p.first + k0.x, vec2(4u * advance, advance));
    {% endfor %}
{% elif x %}
        let inside = Inside({% for j in quads %}k{{ j }}{{ ".xxxx" if x.kind == "vector" }} < vec4(stop), {% endfor %});
        state0 = taken(state0, Values({% for j in quads %}values{{ j }}, {% endfor %}), inside, p.first + k0.x, vec2(advance, places.y - places.x));
{% else %}
    {% for c in "xyzw" %}
        state0 = merged(state0, select(State(), x[at0.{{ c }}], k0.{{ c }} < stop));
    {% endfor %}
{% endif %}
    }

{% for i in range(kernel.outputs) %}
    for (var span = p.lanes / 2u; span > 0u; span /= 2u) {
        if lane - span < span { states[thread] = state{{ i }}; }
        workgroupBarrier();
        if lane < span { state{{ i }} = merged(state{{ i }}, states[thread + span * lane_distance]); }
    }
    {% if not loop.last %}
    workgroupBarrier();
    {% endif %}
{% endfor %}
    if (lane == 0u) & (output < p.count) {
{% for i in range(kernel.outputs) %}
        let at{{ i }} = out_address(output + {{ i }}u) + part * p.out_step;
    {% if last %}
        out[at{{ i }}] = result(state{{ i }});
    {% else %}
        if p.resumes != 0u { state{{ i }} = merged(out[at{{ i }}], state{{ i }}); }
        out[at{{ i }}] = state{{ i }};
    {% endif %}
{% endfor %}
    }
{% endblock %}
