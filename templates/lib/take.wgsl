{# out[i] = row indices[i] of w, as f32. This launch holds rows p.first to p.first + p.n of the table's p.rows,
   and skips the others. A thread writes four weights. Parameters: w (the operand), indexed (else indices[i] is i). #}
{% extends "lib/kernel.wgsl" %}
{% import "matmul/operands.wgsl" as operands %}

{% block declarations %}
{{ operands.loaders({"w": w}, kernel.threads) }}
{% if indexed %}
var<storage, read> indices: array<u32>;
{% endif %}
var<storage, read_write> out: array<u32>;
{% endblock %}

{% block main %}
{{ operands.stage({"w": w}) }}
    let quads = (p.k + 3u) / 4u;
    let i = (group * {{ kernel.threads }}u + thread) / quads;
    let quad = (group * {{ kernel.threads }}u + thread) % quads;
    if i >= p.m { return; }
    let index = {{ "indices[p.indices_base + i]" if indexed else "i" }};
    var bits = vec4(0x7fc00000u);
    if index - p.first < p.n {
        let row = w_row(p.w_base, index - p.first);
{% if w.format.quantized %}
        let run = w_unpack(w_fetch(row, quad / 8u), row, quad / 8u);
        bits = bitcast<vec4<u32>>(w_floats(run, (quad & 4u) != 0u, quad % 4u));
{% else %}
        bits = bitcast<vec4<u32>>(w_floats(w_fetch(row, quad)));
{% endif %}
    } else if index < p.rows {
        return;
    }
{% for c in "xyzw" %}
    if 4u * quad + {{ loop.index0 }}u < p.k { out[p.out_base + i * p.k + 4u * quad + {{ loop.index0 }}u] = bits.{{ c }}; }
{% endfor %}
{% endblock %}
