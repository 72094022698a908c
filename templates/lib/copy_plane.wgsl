{# Copies one plane of quantized rows from their tiles in w to their tiles in out: see formats/layout.py.
   The plane starts at byte p.start of the first tile, and its elements have p.unit bytes. A row has p.parts
   words in it, or as many elements if they are narrower, and a thread copies one. Parameters: rank. #}
{% extends "lib/kernel.wgsl" %}
{% import "lib/strided.wgsl" as strided %}

{% block declarations %}
var<storage, read> w: array<u32>;
var<storage, read_write> out: array<atomic<u32>>;

{{ strided.addresses(["w", "out"], rank) }}
// The word that holds a part of a row, and the part's first bit in it.
fn locate(row: u32, part: u32) -> vec2<u32> {
    let within = part * min(p.unit, 4u);
    let at = p.start + (within / p.unit * 8u + row % 8u) * p.unit + within % p.unit;
    return vec2(row / 8u * p.tile + at / 4u, at % 4u * 8u);
}
{% endblock %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    let source = locate(w_address(i / p.parts), i % p.parts);
    let goal = locate(out_address(i / p.parts), i % p.parts);
    if p.unit >= 4u {
        atomicStore(&out[goal.x], w[source.x]);
    } else {
        let mask = (1u << (8u * p.unit)) - 1u;
        atomicAnd(&out[goal.x], ~(mask << goal.y));
        atomicOr(&out[goal.x], ((w[source.x] >> source.y) & mask) << goal.y);
    }
{% endblock %}
