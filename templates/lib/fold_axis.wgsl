{# The reductions that keep more than one number as they go, over the grid of lib/reduce_axis.wgsl. A State has four
   words. `taken` adds four elements to one, `merged` joins two, and `result` ends it. Launches hand on States.

   Parameters: fold, x (how it is accessed, or none if it holds States), last (it writes results), rank, rows, unroll. #}
{% extends "lib/reduce_axis.wgsl" %}
{% import "lib/elements.wgsl" as elements %}
{% import "lib/strided.wgsl" as strided %}
{% set type = x.type if x else "f32" %}

{% block declarations %}
alias State = vec4<u32>;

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
fn taken_one(state: State, value: {{ type }}, place: u32) -> State {
    let bits = bitcast<u32>(value);
    {% if type == "i32" %}
    let its = bits ^ {{ "0x80000000u" if fold == "argmax" else "0x7fffffffu" }};
    let better = (its > state.x) | (state.y == 0u);
    {% else %}
    let its = rank(bits{{ " ^ 0x80000000u" if fold == "argmin" }});
    let better = its > state.x;
    {% endif %}
    return select(state, State(its, ~place, 0u, 0u), better);
}

// What is not inside repeats an earlier element.
fn taken(state: State, values: vec4<{{ type }}>, places: vec4<u32>, inside: vec4<bool>) -> State {
    let half = taken_one(taken_one(state, values.x, places.x), values.y, places.y);
    return taken_one(taken_one(half, values.z, places.z), values.w, places.w);
}

fn merged(a: State, b: State) -> State { return select(a, b, (b.x > a.x) | ((b.x == a.x) & (b.y > a.y))); }

fn result(state: State) -> u32 { return ~state.y; }
{% elif fold in ("var", "std") %}
// Welford's count, mean and sum of squared deviations. The mean is in two parts, the first element and the rest,
// so that values far from zero keep their digits.
fn taken(state: State, values: vec4<{{ type }}>, places: vec4<u32>, inside: vec4<bool>) -> State {
    let s = bitcast<vec4<f32>>(state);
    let first = select(s.y, f32(values.x), state.x == 0u);
    let deviations = select(vec4(0.0), (vec4<f32>(values) - first) - s.z, inside);
    let count = s.x + dot(vec4<f32>(inside), vec4(1.0));
    let shift = dot(deviations, vec4(1.0)) / count;
    let next = vec4(count, first, s.z + shift, s.w + dot(deviations, deviations - shift));
    return select(state, bitcast<State>(next), inside.x);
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
fn taken(state: State, values: vec4<{{ type }}>, places: vec4<u32>, inside: vec4<bool>) -> State {
    let zero = (bitcast<vec4<u32>>(values){{ " << vec4(1u)" if type == "f32" }}) == vec4(0u);
    return State(state.x + dot(vec4<u32>(inside & {{ "zero" if fold == "all" else "!zero" }}), vec4(1u)), 0u, 0u, 0u);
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
        let rows = {{ "vec4(k0.x, k1.x, k2.x, k3.x)" if unroll == 4 else "vec4(k0.x, vec3(stop))" }};
    {% for c in "xyzw" %}
        let column_{{ c }} = vec4({% for j in range(unroll) %}values{{ j }}.{{ c }}, {% endfor %});
        state{{ loop.index0 }} = taken(state{{ loop.index0 }}, column_{{ c }}, p.first + rows, rows < vec4(stop));
    {% endfor %}
{% elif x %}
    {% for j in range(unroll) %}
        state0 = taken(state0, values{{ j }}, p.first + k{{ j }}, k{{ j }}{{ ".xxxx" if x.kind == "vector" }} < vec4(stop));
    {% endfor %}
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
