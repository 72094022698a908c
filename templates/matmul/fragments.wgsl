{# The shared memory of matrix.wgsl, and what moves operands into it and fragments in and out.
   Places count vectors of 16 bytes. #}

{% macro shared_memory(kernel) %}
{% set units = kernel.units %}
{% set scale = kernel.slots_a_vector %}
alias Left = subgroup_matrix_left<{{ units.dtype }}, {{ units.k }}, {{ units.m }}>;
alias Right = subgroup_matrix_right<{{ units.dtype }}, {{ units.n }}, {{ units.k }}>;
alias Sums = subgroup_matrix_result<{{ units.sums }}, {{ units.n }}, {{ units.m }}>;

{% if units.dtype == "i8" %}
var<workgroup> tile: array<vec{{ 4 // scale }}<u32>, {{ scale * kernel.vectors }}>;

fn shared_float(i: u32) -> f32 { return f32(bitcast<i32>(tile[i / {{ 4 // scale }}u][i % {{ 4 // scale }}u])); }
{% elif units.dtype == "f16" %}
var<workgroup> tile: array<vec4<u32>, {{ kernel.vectors }}>;

fn shared_float(i: u32) -> f32 { return bitcast<f32>(tile[i / 4u][i % 4u]); }

{% include "matmul/f16.wgsl" %}

// The fields under `mask` of a word's even and then its odd bytes, less `zero`, times the scale, plus the offset.
// In the mantissa of `base`, a field needs no conversion.
fn fields_to_f16(word: u32, mask: u32, base: u32, zero: f16, scale: vec2<f16>, offset: vec2<f16>) -> vec2<u32> {
    let origin = bitcast<vec2<f16>>(base) + zero;
    let even = bitcast<vec2<f16>>((word & mask) | base) - origin;
    let odd = bitcast<vec2<f16>>(((word >> 8u) & mask) | base) - origin;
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

fn shared_quad(at: u32) -> vec4<f32> {
{% if scale == 1 %}
    return vec4<f32>(bitcast<vec4<{{ units.sums }}>>(tile[at]));
{% else %}
    return vec4({% for i in range(4) %}shared_float(4u * at + {{ i }}u), {% endfor %});
{% endif %}
}

// The fragment that is `step` fragments along K from a place.
fn load_left(at: u32, step: u32) -> Left {
    return subgroupMatrixLoad<Left, row_major>(&tile, {{ scale }}u * at + {{ units.k * scale // kernel.vector }}u * step, {{ scale * kernel.pitch }}u);
}

fn load_right(at: u32, step: u32) -> Right {
    return subgroupMatrixLoad<Right, col_major>(&tile, {{ scale }}u * at + {{ units.k * scale // kernel.vector }}u * step, {{ scale * kernel.pitch }}u);
}

fn store_sums(at: u32, sums: Sums) {
    subgroupMatrixStore<row_major>(&tile, {{ scale }}u * at, sums, {{ scale * kernel.strip_pitch }}u);
}
{% endmacro %}

{# NAME_shift_of(batch, n) is the power of two by which a row of weights is scaled into f16's range. #}
{% macro weight_shifts(name) %}
var<storage, read> {{ name }}_shifts: array<i32>;

fn {{ name }}_shift_of(batch: u32, n: u32) -> i32 { return {{ name }}_shifts[{{ "n - p.tail_row" if name == "tail" else "batch * p.n + n" }}]; }
{% endmacro %}

{# NAME_store(raw, row, chunk, at, factor) puts a fetched chunk into the tile; as f16, times `factor`.
   Unless it is `checked`, the chunk must lie within K. #}
{% macro storer(stage, as_f16, slots=1, checked=true) %}
{% set name, format = stage.name, stage.operand.format %}
{% if stage.fetch.endswith("_octet") %}
// Rounded x is zero past K, so any weights will do there. A load in a branch would be waited for at once.
fn {{ name }}_fetch_octet(row: u32, octet: u32) -> {{ stage.raw_type }} {
    return array({{ name }}_clamped(row, 2u * octet), {{ name }}_clamped(row, 2u * octet + 1u));
}

{% elif format.quantized and as_f16 %}
fn {{ name }}_store_half(raw: {{ stage.raw_type }}, run: Run, second: bool, at: u32, factor: f32) {
    // This is 1024 twice, since `factor` is positive. Were it a constant, it could not share an instruction with the mask.
    var base = 0x64006400u + (bitcast<u32>(factor) >> 31u);
    {% if format.nibbles %}
    let words = raw.qs;
    let mask = select(0x000f000fu, 0x00f000f0u, second);
    base -= select(0u, 0x10001000u, second);  // in 64, the high nibble counts ones
    {% else %}
    let words = select(run.lo, run.hi, second){{ " ^ vec4(0x80808080u)" if format.signed }};
    let mask = 0x00ff00ffu;
    {% endif %}
    let zero = {{ 128 if format.signed else format.zero }}.0h;
    // Only the scale of zeros can overflow. Any small one will do for them, but an infinity has to stay.
    let own = select(run.scale.x, run.scale.y, second);
    let moved = own * factor{{ " * run.gain" if format.wide }};
    let scale = twice(select(moved, own * 0x1p-80f, abs(moved) > 65504.0));
    let offset = twice({{ "select(run.offset.x, run.offset.y, second) * factor" if format.offsets else "0.0" }});
    {% for pair in ("xy", "zw") %}
    tile[at + {{ loop.index0 }}u] = vec4({% for c in pair %}fields_to_f16(words.{{ c }}, mask, base, zero, scale, offset), {% endfor %});
    {% endfor %}
}

{% endif %}
fn {{ name }}_store(raw: {{ stage.raw_type }}, row: {{ stage.operand.row_type }}, chunk: u32, at: u32, factor: f32) {
{% if stage.operand.prepared and slots == 2 %}
    tile[2u * at] = raw.xy;
    tile[2u * at + 1u] = raw.zw;
{% elif stage.operand.prepared %}
    tile[at] = raw;
{% elif not format.quantized and as_f16 %}
    tile[at] = to_f16({{ name }}_floats(raw[0]) * factor, {{ name }}_floats(raw[1]) * factor);
{% elif not format.quantized %}
    store_floats(at, {{ name }}_floats(raw));
{% elif as_f16 and stage.chunk == 32 %}
    let run = {{ name }}_{{ "unpack" if checked else "decode" }}(raw, row, chunk);
    {{ name }}_store_half(raw, run, false, at, factor);
    {{ name }}_store_half(raw, run, true, at + 2u, factor);
{% elif as_f16 %}
    {{ name }}_store_half(raw, {{ name }}_unpack(raw, row, chunk / 2u), chunk % 2u == 1u, at, factor);
{% else %}
    let run = {{ name }}_unpack(raw, row, chunk / 2u);
    {% for j in range(4) %}
    store_floats(at + {{ j }}u, {{ name }}_floats(run, chunk % 2u == 1u, {{ j }}u));
    {% endfor %}
{% endif %}
}
{% endmacro %}
