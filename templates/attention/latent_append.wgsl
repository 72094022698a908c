{# Readies new tokens for latent attention. A token's first workgroup normalizes its latent, rotates the key that
   follows it, and writes both as one row of the cache. Its others rotate the ends of the heads of `q`, and put them
   behind the absorbed parts in `queries`. A row that the cache cannot hold is stored as NaN.
   Parameters: heads (of a cached row), rank. #}
{% extends "lib/kernel.wgsl" %}
{% set layout, access, pairing, rotary = "paged", "read_write", "adjacent", heads.size - rank %}
{% set threads = kernel.threads %}

{% block declarations %}
{% include "attention/batch.wgsl" %}
{% include "attention/cache.wgsl" %}
{% include "attention/turn.wgsl" %}
const RANK = {{ rank }}u;
const END_PAIRS = {{ kernel.end_pairs }}u;

var<storage, read> q: array<f32>;
var<storage, read> compressed: array<f32>;
var<storage, read> norm: array<f32>;
var<storage, read_write> queries: array<vec2<f32>>;
var<workgroup> row: array<f32, {{ 8 * heads.octets }}>;
var<workgroup> squares: array<f32, {{ threads }}>;

fn row_quad(at: u32) -> vec4<f32> { return vec4(row[at], row[at + 1u], row[at + 2u], row[at + 3u]); }

fn row_octet(octet: u32) -> Octet { return Octet(row_quad(8u * octet), row_quad(8u * octet + 4u)); }

// Pairs past the rotated ones are padding.
fn rotated(values: vec2<f32>, pair: u32, token: Chunk) -> vec2<f32> {
    return select(vec2(0.0), turned(values, pair, token.position), pair < ROTATED_PAIRS);
}
{% if heads.dtype == "q8_0" %}

{% include "attention/to_bytes.wgsl" %}

fn scale_bits(wanted: u32) -> u32 {
    let block = min(wanted, {{ heads.blocks - 1 }}u);
    var largest = 0u;
    for (var i = 0u; i < 4u; i++) { largest = max(largest, max_abs_bits(row_octet(4u * block + i))); }
    return select(pack2x16float(vec2(bitcast<f32>(largest) / 127.0, 0.0)), 0x7e00u, largest > LARGEST_CACHED);
}
{% endif %}

// Element i of a row of the cache.
fn stored(i: u32) -> vec{{ 2 if heads.dtype == "q8_0" else 4 }}<u32> {
{% if heads.dtype == "f32" %}
    return bitcast<vec4<u32>>(row_quad(4u * i));
{% elif heads.dtype == "f16" %}
    return select(to_f16(row_octet(i)), vec4(0x7e007e00u), max_abs_bits(row_octet(i)) > bitcast<u32>(65504.0f));
{% else %}
    if i >= OCTETS {
        let block = 4u * (i - OCTETS);
        return vec2(scale_bits(block) | (scale_bits(block + 1u) << 16u), scale_bits(block + 2u) | (scale_bits(block + 3u) << 16u));
    }
    let scale = unpack2x16float(scale_bits(i / 4u)).x;
    return vec2(to_bytes(row_quad(8u * i), scale), to_bytes(row_quad(8u * i + 4u), scale));
{% endif %}
}
{% endblock %}

{% block main %}
    let token = token_at(group / p.parts);
    if token.count == 0u { return; }
    if group % p.parts > 0u {
        let i = (group % p.parts - 1u) * {{ threads }}u + thread;
        let head = i / END_PAIRS;
        let pair = i % END_PAIRS;
        if head < p.heads {
            let at = p.q_base + token.first * p.q_stride + head * p.q_head_stride + 2u * min(pair, ROTATED_PAIRS - 1u);
            queries[(token.first * p.heads + head) * 4u * OCTETS + RANK / 2u + pair] = rotated(vec2(q[at], q[at + 1u]), pair, token);
        }
        return;
    }

    let start = p.compressed_base + token.first * p.compressed_stride;
    let first = slot_of(token.table, token.position) * ROW;
    var sum = 0.0;
{% for i in range(0, rank, threads) %}
    let at{{ i }} = min(thread + {{ i }}u, RANK - 1u);
    let value{{ i }} = select(0.0, compressed[start + at{{ i }}], thread + {{ i }}u < RANK);
    let gain{{ i }} = norm[p.norm_base + at{{ i }}];
    sum = fma(value{{ i }}, value{{ i }}, sum);
{% endfor %}
    for (var pair = thread; pair < END_PAIRS; pair += {{ threads }}u) {
        let at = start + RANK + 2u * min(pair, ROTATED_PAIRS - 1u);
        let values = rotated(vec2(compressed[at], compressed[at + 1u]), pair, token);
        row[RANK + 2u * pair] = values.x;
        row[RANK + 2u * pair + 1u] = values.y;
    }
    squares[thread] = sum;
    workgroupBarrier();
    var sums = vec4(0.0);
    for (var i = 0u; i < {{ threads }}u; i += 4u) { sums += vec4(squares[i], squares[i + 1u], squares[i + 2u], squares[i + 3u]); }
    let factor = inverseSqrt(dot(sums, vec4(1.0)) / {{ rank }}.0 + bitcast<f32>(p.eps));
{% for i in range(0, rank, threads) %}
    if thread + {{ i }}u < RANK { row[at{{ i }}] = value{{ i }} * factor * gain{{ i }}; }
{% endfor %}
    workgroupBarrier();
    for (var i = thread; i < ROW; i += {{ threads }}u) { cache[first + i] = stored(i); }
{% endblock %}
