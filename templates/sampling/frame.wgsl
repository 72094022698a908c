{# The frame of the sampling kernels. A workgroup takes one of p.parts parts of a row of p.vocabulary logits.
   `settings` is laid out in model_ops/sampling.py. #}
{% extends "lib/kernel.wgsl" %}

{% block declarations %}
const NONE = 0xffffffffu;
const MASKED = -3e38;

var<storage, read> settings: array<vec4<u32>>;
var<workgroup> found: array<vec2<u32>, {{ kernel.threads + 16 }}>;

struct Filters { coldness: f32, top_k: u32, top_p: f32, log_min_p: f32 }

fn filters_of(row: u32) -> Filters {
    let words = settings[3u * row];
    return Filters(bitcast<f32>(words.x), words.y, bitcast<f32>(words.z), bitcast<f32>(words.w));
}

// An integer in the order of the floats, with both zeros alike and NaN last.
fn rank_of(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    let size = bits & 0x7fffffffu;
    return select(select(0x80000000u + size, 0x80000000u - size, bits != size), NONE, size > 0x7f800000u);
}

fn value_of(rank: u32) -> f32 { return bitcast<f32>(select(0u - rank, rank - 0x80000000u, rank >= 0x80000000u)); }

// Whether a row whose largest logit has this rank gives a token.
fn usable(rank: u32) -> bool { return rank > rank_of(MASKED) && rank < 0xff800000u; }

// Of two (rank, id), the higher rank, or the lower id.
fn better(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> { return select(a, b, b.x > a.x || (b.x == a.x && b.y < a.y)); }

fn added(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> { return bitcast<vec2<u32>>(bitcast<vec2<f32>>(a) + bitcast<vec2<f32>>(b)); }

{% for step in ("better", "added") %}
fn all_{{ step }}(thread: u32, own: vec2<u32>) -> vec2<u32> {
    workgroupBarrier();
    found[thread] = own;
    workgroupBarrier();
    if thread < 16u {
        var result = own;
        for (var i = thread + 16u; i < {{ kernel.threads }}u; i += 16u) { result = {{ step }}(result, found[i]); }
        found[{{ kernel.threads }}u + thread] = result;
    }
    workgroupBarrier();
    var result = found[{{ kernel.threads }}u];
    for (var i = 1u; i < 16u; i++) { result = {{ step }}(result, found[{{ kernel.threads }}u + i]); }
    return result;
}

{% endfor %}
fn total_of(thread: u32, own: f32) -> f32 { return bitcast<f32>(all_added(thread, vec2(bitcast<u32>(own), 0u)).x); }

// The ids of a part.
fn part_range(part: u32) -> vec2<u32> {
    let size = (p.vocabulary + p.parts - 1u) / p.parts;
    return min(vec2(part, part + 1u) * size, vec2(p.vocabulary));
}

{% block helpers %}{% endblock %}
{% endblock %}

{% block main %}
    let row = group / p.parts;
    let ids = part_range(group % p.parts);
{% block part %}{% endblock %}
{% endblock %}
