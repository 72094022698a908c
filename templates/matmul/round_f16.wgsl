{# For each row of x, the exponent that moves its largest magnitude to between 2^13 and 2^14. With `convert`,
   also the row so scaled as f16, padded with zeros to p.padded_k. With `norm`, the row is RMS-normed first.
   A workgroup a row. Parameters: x (the operand), batch_axes, convert, norm. #}
{% extends "lib/kernel.wgsl" %}
{% import "matmul/batch.wgsl" as batch %}
{% import "matmul/norm.wgsl" as rms %}
{% import "matmul/operands.wgsl" as operands %}
{% set threads = kernel.threads %}

{% block declarations %}
{% include "lib/max_abs.wgsl" %}
{{ operands.loaders({"x": x}, threads) }}
{{ batch.starts(["x"], batch_axes) }}
var<storage, read_write> shifts: array<i32>;
var<workgroup> row_max: atomic<u32>;
{% if norm %}

{{ rms.weights() }}
{{ rms.workgroup_sum(threads) }}
{% endif %}
{% if not x.format.quantized %}

// Eight values, times the norm's weights if there is one, and the sum of their squares before that.
struct Octet { a: vec4<f32>, b: vec4<f32>, squares: f32 }

fn load_octet(row: u32, i: u32) -> Octet {
    let a = x_floats(x_fetch(row, 2u * i));
    let b = x_floats(x_fetch(row, 2u * i + 1u));
    {% if norm %}
    let last = p.k / 4u - 1u;
    return Octet(a * norm_weight(min(2u * i, last)), b * norm_weight(min(2u * i + 1u, last)), dot(a, a) + dot(b, b));
    {% else %}
    return Octet(a, b, 0.0);
    {% endif %}
}

fn largest_of(octet: Octet) -> u32 { return max(max_abs_bits(octet.a), max_abs_bits(octet.b)); }
{% endif %}
{% if convert %}

var<storage, read_write> out: array<vec4<u32>>;

{% include "matmul/f16.wgsl" %}
{% include "matmul/patches.wgsl" %}

fn store_octet(index: u32, i: u32, octet: Octet, normalizer: f32, factor: f32) {
    if i < p.padded_k / 8u {
        out[patch_row(index) + patch_offset(i)] = to_f16(octet.a * normalizer * factor, octet.b * normalizer * factor);
    }
}
{% endif %}
{% endblock %}

{% block main %}
{{ operands.stage({"x": x}) }}
    if thread == 0u { atomicStore(&row_max, 0u); }
    workgroupBarrier();
    let row = x_row(x_start(group / p.m), group % p.m);
{% if x.format.quantized %}
    var largest = 0u;
    for (var i = thread; i < p.k / 32u; i += {{ threads }}u) {
        let run = x_unpack(x_fetch(row, i), row, i);
        largest = max(largest, max_abs_bits(run.offset.xyxy));
    {% for j in range(8) %}
        largest = max(largest, max_abs_bits(x_floats(run, {{ (j >= 4) | lower }}, {{ j % 4 }}u)));
    {% endfor %}
    }
{% else %}
    // A thread keeps its first two octets, which in most rows are all that it has.
    let first = load_octet(row, thread);
    let second = load_octet(row, thread + {{ threads }}u);
    var largest = max(largest_of(first), largest_of(second));
    var squares = first.squares + second.squares;
    for (var i = thread + {{ 2 * threads }}u; 8u * i < p.k; i += {{ 2 * threads }}u) {
        let one = load_octet(row, i);
        let other = load_octet(row, i + {{ threads }}u);
        largest = max(largest, max(largest_of(one), largest_of(other)));
        squares += one.squares + other.squares;
    }
{% endif %}
    atomicMax(&row_max, largest);
{% if norm %}
    let normalizer = norm_factor(workgroup_sum(thread, squares));
    largest = bitcast<u32>(bitcast<f32>(atomicLoad(&row_max)) * normalizer) & 0x7fffffffu;
{% else %}
    workgroupBarrier();
    let normalizer = 1.0;
    largest = atomicLoad(&row_max);
{% endif %}
    // A row of zeros is left alone, since its blocks may still have large scales.
    let shift = select(min(140 - i32(largest >> 23u), 126), 0, largest == 0u);
    if thread == 0u { shifts[group] = shift; }
{% if convert %}
    let factor = power_of_two(shift);
    store_octet(group, thread, first, normalizer, factor);
    store_octet(group, thread + {{ threads }}u, second, normalizer, factor);
    for (var i = thread + {{ 2 * threads }}u; i < p.padded_k / 8u; i += {{ 2 * threads }}u) {
        let one = load_octet(row, i);
        let other = load_octet(row, i + {{ threads }}u);
        store_octet(group, i, one, normalizer, factor);
        store_octet(group, i + {{ threads }}u, other, normalizer, factor);
    }
{% endif %}
{% endblock %}
