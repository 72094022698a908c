{# The shared memory of matrix.wgsl, and what moves operands into it and fragments in and out.
   Places count vectors of 16 bytes. #}

{% macro shared_memory(kernel) %}
{% set units = kernel.units %}
{% set scale = 1 if units.dtype == "f16" else 4 %}
alias Left = subgroup_matrix_left<{{ units.dtype }}, {{ units.k }}, {{ units.m }}>;
alias Right = subgroup_matrix_right<{{ units.dtype }}, {{ units.n }}, {{ units.k }}>;
alias Sums = subgroup_matrix_result<f32, {{ units.n }}, {{ units.m }}>;

{% if units.dtype == "f16" %}
var<workgroup> tile: array<vec4<u32>, {{ kernel.vectors }}>;

fn shared_float(i: u32) -> f32 { return bitcast<f32>(tile[i / 4u][i % 4u]); }

{% include "matmul/f16.wgsl" %}

// A word's bytes, less `zero`, times the scale, plus the offset. In the mantissa of 1024, a byte needs no
// conversion. As a parameter, that constant shares an instruction with the mask.
fn bytes_to_f16(word: u32, zero: f16, scale: vec2<f16>, offset: vec2<f16>) -> vec2<u32> {
    let even = bitcast<vec2<f16>>((word & 0x00ff00ffu) | p.f16_1024) - (1024.0h + zero);
    let odd = bitcast<vec2<f16>>(((word & 0xff00ff00u) >> 8u) + p.f16_1024) - (1024.0h + zero);
    return vec2(bitcast<u32>(fma(even, scale, offset)), bitcast<u32>(fma(odd, scale, offset)));
}

fn twice(value: f32) -> vec2<f16> { return bitcast<vec2<f16>>(pack2x16float(vec2(value))); }
{% else %}
var<workgroup> tile: array<f32, {{ 4 * kernel.vectors }}>;

fn shared_float(i: u32) -> f32 { return tile[i]; }

fn store_floats(at: u32, values: vec4<f32>) {
    {% for c in "xyzw" %}
    tile[4u * at + {{ loop.index0 }}u] = values.{{ c }};
    {% endfor %}
}
{% endif %}

fn load_left(at: u32) -> Left {
    return subgroupMatrixLoad<Left, row_major>(&tile, {{ scale }}u * at, {{ scale * kernel.pitch }}u);
}

fn load_right(at: u32) -> Right {
    return subgroupMatrixLoad<Right, col_major>(&tile, {{ scale }}u * at, {{ scale * kernel.pitch }}u);
}

fn store_sums(at: u32, sums: Sums) {
    subgroupMatrixStore<row_major>(&tile, {{ scale }}u * at, sums, {{ scale * kernel.strip_pitch }}u);
}
{% endmacro %}

{# NAME_store(raw, row, chunk, at, factor) puts a fetched chunk into the tile; as f16, times `factor`. #}
{% macro storer(stage, as_f16) %}
{% set name, format = stage.name, stage.operand.format %}
{% if stage.fetch.endswith("_octet") %}
// Rounded x is zero past K, so any weights will do there. A load in a branch would be waited for at once.
fn {{ name }}_fetch_octet(row: u32, octet: u32) -> {{ stage.raw_type }} {
    return array({{ name }}_clamped(row, 2u * octet), {{ name }}_clamped(row, 2u * octet + 1u));
}

{% elif format.quantized and as_f16 %}
fn {{ name }}_store_half(run: Run, second: bool, at: u32, factor: f32) {
    let words = select(run.lo, run.hi, second){{ " ^ vec4(0x80808080u)" if format.signed }};
    let zero = {{ 128 if format.signed else format.zero }}.0h;
    // Only the scale of zeros can overflow. Any small one will do for them, but an infinity has to stay.
    let own = select(run.scale.x, run.scale.y, second);
    let moved = own * factor{{ " * run.gain" if format.wide }};
    let scale = twice(select(moved, own * 0x1p-80f, abs(moved) > 65504.0));
    let offset = twice({{ "select(run.offset.x, run.offset.y, second) * factor" if format.offsets else "0.0" }});
    tile[at] = vec4(bytes_to_f16(words.x, zero, scale, offset), bytes_to_f16(words.y, zero, scale, offset));
    tile[at + 1u] = vec4(bytes_to_f16(words.z, zero, scale, offset), bytes_to_f16(words.w, zero, scale, offset));
}

{% endif %}
fn {{ name }}_store(raw: {{ stage.raw_type }}, row: {{ stage.operand.row_type }}, chunk: u32, at: u32, factor: f32) {
{% if stage.operand.prepared %}
    tile[at] = raw;
{% elif not format.quantized and as_f16 %}
    tile[at] = to_f16({{ name }}_floats(raw[0]) * factor, {{ name }}_floats(raw[1]) * factor);
{% elif not format.quantized %}
    store_floats(at, {{ name }}_floats(raw));
{% elif as_f16 and stage.chunk == 32 %}
    let run = {{ name }}_unpack(raw, row, chunk);
    {{ name }}_store_half(run, false, at, factor);
    {{ name }}_store_half(run, true, at + 2u, factor);
{% elif as_f16 %}
    {{ name }}_store_half({{ name }}_unpack(raw, row, chunk / 2u), chunk % 2u == 1u, at, factor);
{% else %}
    let run = {{ name }}_unpack(raw, row, chunk / 2u);
    {% for j in range(4) %}
    store_floats(at + {{ j }}u, {{ name }}_floats(run, chunk % 2u == 1u, {{ j }}u));
    {% endfor %}
{% endif %}
}
{% endmacro %}
