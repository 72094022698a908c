{# x @ A.T with the A of each token's adapter, or zeros for a token that has none, laid out as low_rank.wgsl
   says. A workgroup takes one token and `ranks` rows of A. Workgroups that share those are neighbours.

   Parameters: format (of A, whose rows are padded to vectors of four), several (adapters), norm (an RMS norm
   of x comes first), aligned (x's rows are whole vectors), ranks, unroll, width (the threads). #}
{% extends "lib/kernel.wgsl" %}
{% import "matmul/low_rank.wgsl" as lora %}
{% set sums, lanes = kernel.sums, kernel.lanes %}

{% macro quads(name) %}
var<storage, read> {{ name }}: array<{{ "vec4<f32>" if aligned else "f32" }}>;

fn {{ name }}_quad(row: u32, quad: u32) -> vec4<f32> {
{% if aligned %}
    return {{ name }}[row * (p.k / 4u) + quad];
{% else %}
    let columns = vec4(4u * quad) + vec4(0u, 1u, 2u, 3u);
    let at = vec4(row * p.k) + min(columns, vec4(p.k - 1u));
    return select(vec4(0.0), vec4({{ name }}[at.x], {{ name }}[at.y], {{ name }}[at.z], {{ name }}[at.w]), columns < vec4(p.k));
{% endif %}
}
{% endmacro %}

{% block declarations %}
{{ quads("x") }}
{% if norm %}
{{ quads("norm") }}
{% endif %}
var<storage, read> a: array<{{ "vec2<u32>" if format.name == "bf16" else "vec4<f32>" }}>;
{% block buffers %}
var<storage, read> adapters: array<i32>;
{% endblock %}
var<storage, read_write> out: array<f32>;
var<workgroup> by_thread: array<f32, {{ sums * width }}>;
var<workgroup> by_lane: array<f32, {{ sums * lanes }}>;

fn total(sum: u32) -> f32 {
    var result = 0.0;
{% for lane in range(lanes) %}
    result += by_lane[sum * {{ lanes }}u + {{ lane }}u];
{% endfor %}
    return result;
}
{% endblock %}

{% block main %}
    let token = group % p.m;
    let first = group / p.m * {{ ranks }}u;
{% block adapter %}
    let chosen = adapters[p.first_token + token];
    // With one adapter, no load has to wait for that one.
    let adapter = {{ "u32(max(chosen, 0))" if several else "0u" }};
{% endblock %}
    let quads = (p.k + 3u) / 4u;
    let row = (adapter * p.rank + first) * quads;
{% for i in range(sums) %}
    var sum{{ i }} = 0.0;
{% endfor %}
    for (var start = thread; start < quads; start += {{ unroll * width }}u) {
{% for u in range(unroll) %}
        let quad{{ u }} = min(start + {{ u * width }}u, quads - 1u);
        var x{{ u }} = select(vec4(0.0), x_quad(token, quad{{ u }}), start + {{ u * width }}u < quads);
    {% if norm %}
        let gains{{ u }} = norm_quad(0u, quad{{ u }});
    {% endif %}
    {% for i in range(ranks) %}
        let a{{ u }}_{{ i }} = a[row + {{ i }}u * quads + quad{{ u }}];
    {% endfor %}
{% endfor %}
{% for u in range(unroll) %}
    {% if norm %}
        sum{{ ranks }} += dot(x{{ u }}, x{{ u }});
        x{{ u }} *= gains{{ u }};
    {% endif %}
    {% for i in range(ranks) %}
        sum{{ i }} += dot(x{{ u }}, {{ lora.floats(format, "a%d_%d" % (u, i)) }});
    {% endfor %}
{% endfor %}
    }

{% for i in range(sums) %}
    by_thread[{{ i * width }}u + thread] = sum{{ i }};
{% endfor %}
    workgroupBarrier();
    if thread < {{ sums * lanes }}u {
        let at = thread / {{ lanes }}u * {{ width }}u + thread % {{ lanes }}u;
        var sum = 0.0;
{% for i in range(0, width, lanes) %}
        sum += by_thread[at + {{ i }}u];
{% endfor %}
        by_lane[thread] = sum;
    }
    workgroupBarrier();
{% block results %}
    let result = token * (4u + p.rank);
    if thread < {{ ranks }}u {
        var value = total(thread);
{% if norm %}
        value *= inverseSqrt(total({{ ranks }}u) / f32(p.k) + bitcast<f32>(p.eps));
{% endif %}
        out[result + 4u + first + thread] = select(0.0, value, chosen >= 0);
    }
    if first == 0u && thread < 4u { out[result + thread] = f32(adapter); }
{% endblock %}
{% endblock %}
