{# A round of a merge sort that keeps only the largest. A row's p.length entries lie in sorted lists of p.list, and
   p.ways lists are merged into one of at most p.kept. A thread counts the entries that come before its own.
   An entry is (rank, place). Parameters: x (the values, in the first round), last (it writes places), rank. #}
{% extends "lib/kernel.wgsl" %}
{% import "lib/elements.wgsl" as elements %}
{% import "lib/strided.wgsl" as strided %}

{% block declarations %}
{% if x %}
{{ elements.conversions() }}
{{ elements.reader("x", x) }}
{{ strided.addresses(["x"], rank) }}
{% include "nn/float_rank.wgsl" %}

fn row_start(row: u32) -> u32 { return x_address(row); }

fn entry(start: u32, i: u32) -> vec2<u32> {
    let bits = bitcast<u32>(x_values(vec4(start + i * p.x_step)).x);
    return vec2({{ "bits ^ 0x80000000u" if x.type == "i32" else "rank(bits)" }}, i);
}
{% else %}
var<storage, read> x: array<vec2<u32>>;

fn row_start(row: u32) -> u32 { return row * p.length; }

fn entry(start: u32, i: u32) -> vec2<u32> { return x[start + i]; }
{% endif %}
var<storage, read_write> out: array<{{ "u32" if last else "vec2<u32>" }}>;
{% if last %}
{{ strided.addresses(["out"], rank) }}
{% else %}
fn out_address(row: u32) -> u32 { return row * p.out_length; }
{% endif %}
{% endblock %}

{% block main %}
    let index = group * {{ kernel.threads }}u + thread;
    if index >= p.count { return; }
    let row = index / p.length;
    let start = row_start(row);
    let own = entry(start, index % p.length);
    let merged = index % p.length / (p.list * p.ways);
    let stop = min((merged + 1u) * p.list * p.ways, p.length);
    var before = 0u;
    for (var first = merged * p.list * p.ways; (first < stop) & (before < p.kept); first += p.list) {
        var low = first;
        var high = min(first + p.list, stop);
        while low < high {
            let middle = low + (high - low) / 2u;
            let other = entry(start, middle);
            if (other.x > own.x) | ((other.x == own.x) & (other.y < own.y)) { low = middle + 1u; } else { high = middle; }
        }
        before += low - first;
    }
    if before < p.kept { out[out_address(row) + merged * p.kept + before] = own{{ ".y" if last }}; }
{% endblock %}
