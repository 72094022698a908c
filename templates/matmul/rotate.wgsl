{# Rounds a matrix to int8 with one scale a row, as matrix units need. A Hadamard rotation of each 256 values
   comes first, which spreads large values out. It is applied to both operands, so their product is unchanged.
   Eight neighbouring threads share a rotation, with a run of 32 each. Rows are padded with zeros to p.padded_k.

   Parameters: x (the operand), norm (an RMS norm comes first), and stage:
     whole     a workgroup finds a row's scale, and converts the row
     measure   it only finds the scale, which is kept with a weight
     convert   a thread converts a run, with the scale that was kept #}
{% extends "lib/kernel.wgsl" %}
{% import "matmul/int8.wgsl" as bytes %}
{% import "matmul/norm.wgsl" as rms %}
{% import "matmul/operands.wgsl" as operands %}
{% set threads = kernel.threads %}
{# These signs come first, and one for each run, or the values' mean would gather in one of them. #}
{% set signs = "+++-+++-+++----+" * 2 %}

{% block declarations %}
{{ bytes.rounding() }}
{{ operands.loaders({"x": x}, threads) }}
var<storage, {{ "read" if stage == "convert" else "read_write" }}> scales: array<f32>;
var<workgroup> row_max: atomic<u32>;
{% if norm %}

{{ rms.weights() }}
{{ rms.workgroup_sum(threads) }}
{% endif %}

// A run after the rotation, which makes it 16 times as long, and the sum of its squares before the norm.
struct Rotated { quads: array<vec4<f32>, 8>, squares: f32 }

fn butterflies(v: vec4<f32>) -> vec4<f32> {
    let pairs = vec4(v.x + v.y, v.x - v.y, v.z + v.w, v.z - v.w);
    return vec4(pairs.xy + pairs.zw, pairs.xy - pairs.zw);
}

// Runs past p.k are zero.
fn rotated(index: u32, run: u32) -> Rotated {
    let row = x_row(p.x_base, index);
    let sign = select(1.0, -1.0, run % 8u == 3u || run % 8u == 6u);
    var squares = 0.0;
{% if x.format.quantized %}
    let unpacked = x_unpack(x_fetch(row, run), row, run);
{% endif %}
{% for j in range(8) %}
    {% if x.format.quantized %}
    var quad{{ j }} = x_floats(unpacked, {{ (j >= 4) | lower }}, {{ j % 4 }}u);
    {% else %}
    var quad{{ j }} = x_floats(x_fetch(row, 8u * run + {{ j }}u));
    {% endif %}
{% endfor %}
{% for j in range(8) %}
    {% if norm %}
    squares += dot(quad{{ j }}, quad{{ j }});
    quad{{ j }} *= norm_weight(8u * min(run, p.k / 32u - 1u) + {{ j }}u);
    {% endif %}
    let stage0_{{ j }} = butterflies(quad{{ j }} * sign * vec4({{ signs[4 * j:4 * j + 4] | map("replace", "+", "") | join("1.0, ") }}1.0));
{% endfor %}
{% for span in (1, 2, 4) %}
    {% set before = "stage%d_" % loop.index0 %}
    {% set after = "stage%d_" % loop.index %}
    {% for j in range(8) if j // span % 2 == 0 %}
    let {{ after }}{{ j }} = {{ before }}{{ j }} + {{ before }}{{ j + span }};
    let {{ after }}{{ j + span }} = {{ before }}{{ j }} - {{ before }}{{ j + span }};
    {% endfor %}
{% endfor %}
    var quads = array({% for j in range(8) %}stage3_{{ j }}, {% endfor %});
{% for span in (1, 2, 4) %}
    {% for j in range(8) %}
    quads[{{ j }}] = fma(quads[{{ j }}], vec4(select(1.0, -1.0, (run & {{ span }}u) != 0u)), subgroupShuffleXor(quads[{{ j }}], {{ span }}u));
    {% endfor %}
{% endfor %}
    return Rotated(quads, squares);
}

fn largest_of(run: Rotated) -> u32 {
    var largest = 0u;
{% for j in range(8) %}
    largest = max(largest, max_abs_bits(run.quads[{{ j }}]));
{% endfor %}
    return largest;
}
{% if stage != "measure" %}

var<storage, read_write> out: array<vec4<u32>>;

{% include "matmul/patches.wgsl" %}

// The halves of two neighbouring runs alternate, so that two threads store to one sector.
fn store_run(index: u32, run: u32, values: Rotated, scale: f32) {
    if run >= p.padded_k / 32u { return; }
{% for half in range(2) %}
    out[patch_row(index) + patch_offset(run / 2u * 4u + run % 2u + {{ 2 * half }}u)] = vec4(
        {% for j in range(4) %}to_bytes(values.quads[{{ 4 * half + j }}], scale), {% endfor %});
{% endfor %}
}
{% endif %}
{% endblock %}

{% block main %}
{{ operands.stage({"x": x}) }}
{% if stage == "convert" %}
    let i = group * {{ threads }}u + thread;
    let index = min(i / (p.padded_k / 4u) * 8u + i / 8u % 8u, p.m - 1u);
    let run = i % (p.padded_k / 4u) / 64u * 8u + i % 8u;
    store_run(index, run, rotated(index, run), scales[index]);
{% else %}
    if thread == 0u { atomicStore(&row_max, 0u); }
    workgroupBarrier();
    // A thread keeps its first run, which in most rows is its only one.
    let first = rotated(group, thread);
    var largest = largest_of(first);
    var squares = first.squares;
    for (var run = thread + {{ threads }}u; run < p.padded_k / 32u; run += {{ threads }}u) {
        let values = rotated(group, run);
        largest = max(largest, largest_of(values));
        squares += values.squares;
    }
    atomicMax(&row_max, largest);
    {% if norm %}
    let normalizer = norm_factor(workgroup_sum(thread, squares));
    {% else %}
    workgroupBarrier();
    let normalizer = 1.0;
    {% endif %}
    let scale = scale_for(atomicLoad(&row_max));
    {% if stage == "measure" %}
    if thread == 0u { scales[group] = scale; }
    {% else %}
    // x's scale undoes the growth of both operands.
    if thread == 0u { scales[group] = scale * normalizer * (1.0 / 256.0); }
    store_run(group, thread, first, scale);
    for (var run = thread + {{ threads }}u; run < p.padded_k / 32u; run += {{ threads }}u) {
        store_run(group, run, rotated(group, run), scale);
    }
    {% endif %}
{% endif %}
{% endblock %}
