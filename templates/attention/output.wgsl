{# What becomes of a row's weighted sums. `stats` is the score that the weights are relative to, and their total.
   With `split` they are kept for combine.wgsl, followed by the stats. Needs: form, split. #}
const QUADS = {{ 2 * form.heads.octets }}u;

{% if split %}
var<storage, read_write> partials: array<vec4<f32>>;

fn store_quad(token: u32, head: u32, part: u32, quad: u32, sums: vec4<f32>, stats: vec2<f32>) {
    let start = ((token * p.heads + head) * p.splits + part) * (QUADS + 1u);
    partials[start + quad] = sums;
    if quad == 0u { partials[start + QUADS] = vec4(stats, 0.0, 0.0); }
}
{% else %}
{% if form.sinks %}
var<storage, read> sinks: array<f32>;
{% endif %}
{% if form.shifted %}
{% include "attention/shifts.wgsl" %}
{% endif %}
var<storage, read_write> out: array<{{ "vec4<f32>" if form.aligned else "f32" }}>;

fn store_quad(token: u32, head: u32, part: u32, quad: u32, sums: vec4<f32>, stats: vec2<f32>) {
    var total = stats.y;
{% if form.sinks %}
    total += exp2(min(sinks[p.sinks_base + head] * 1.4426950408889634 - stats.x, 120.0));
{% endif %}
    // A row that sees no key gives zeros.
    var values = sums * select(1.0 / total, 0.0, total == 0.0);
{% if form.shifted %}
    values *= power_of_two(-shifts(token / p.length, head / p.ratio).y);
{% endif %}
    let at = p.out_base + token / p.length * p.out_stride0 + head * p.out_stride1 + token % p.length * p.out_stride2 + 4u * quad;
{% if form.aligned %}
    if 4u * quad < p.out_size { out[at / 4u] = values; }
{% else %}
    {% for i in range(4) %}
    if 4u * quad + {{ i }}u < p.out_size { out[at + {{ i }}u] = values[{{ i }}]; }
    {% endfor %}
{% endif %}
}
{% endif %}
