{# Loaders of tensors that are not quantized. #}

{# NAME_bits(i) is element i as stored, and NAME_at(i) its value. #}
{% macro scalars(name, format) %}
var<storage, read> {{ name }}: array<u32>;

fn {{ name }}_bits(i: u32) -> u32 {
{% if format.block_bytes == 4 %}
    return {{ name }}[i];
{% else %}
    return ({{ name }}[i / 2u] >> (i % 2u * 16u)) & 0xffffu;
{% endif %}
}

fn {{ name }}_at(i: u32) -> f32 {
    let bits = {{ name }}_bits(i);
    return {{ {
        "f32": "bitcast<f32>(bits)",
        "f16": "unpack2x16float(bits).x",
        "bf16": "bitcast<f32>(bits << 16u)",
        "i32": "f32(bitcast<i32>(bits))",
        "bool": "f32(bits)",
    }[format.name] }};
}
{% endmacro %}

{# A matrix with rows of p.k elements, read four at a time. `aligned` promises that the four are one vector.

   NAME_row(base, index)     where a row starts
   NAME_load(row, quad)      elements 4 * quad to 4 * quad + 3, which must exist
   NAME_fetch(row, quad)     the same, with zeros past p.k
   NAME_clamped(row, quad)   the same, with some of the row's elements past p.k
   NAME_floats(raw)          their values #}
{% macro loader(name, format, aligned) %}
{% set packed = aligned and format.block_bytes == 2 %}
alias {{ name }}_Raw = {{ "vec2<u32>" if packed else "vec4<f32>" }};

fn {{ name }}_row(base: u32, index: u32) -> u32 {
    return (base + index * p.{{ name }}_row_stride){{ " / 4u" if aligned }};
}

{% if aligned %}
var<storage, read> {{ name }}: array<{{ name }}_Raw>;

fn {{ name }}_load(row: u32, quad: u32) -> {{ name }}_Raw { return {{ name }}[row + quad]; }

fn {{ name }}_clamped(row: u32, quad: u32) -> {{ name }}_Raw { return {{ name }}_load(row, min(quad, p.k / 4u - 1u)); }

fn {{ name }}_fetch(row: u32, quad: u32) -> {{ name }}_Raw {
    {# With no argument, naga's HLSL would define this zero once for each alias of the type, and fail. #}
    var raw = {{ name }}_Raw(0);
    if quad < p.k / 4u { raw = {{ name }}_load(row, quad); }
    return raw;
}
{% else %}
{{ scalars(name, format) }}
fn {{ name }}_gather(row: u32, k: vec4<u32>) -> vec4<f32> {
    let at = row + k * p.{{ name }}_k_stride;
    return vec4({{ name }}_at(at.x), {{ name }}_at(at.y), {{ name }}_at(at.z), {{ name }}_at(at.w));
}

fn {{ name }}_load(row: u32, quad: u32) -> vec4<f32> { return {{ name }}_gather(row, 4u * quad + vec4(0u, 1u, 2u, 3u)); }

fn {{ name }}_clamped(row: u32, quad: u32) -> vec4<f32> {
    return {{ name }}_gather(row, min(4u * quad + vec4(0u, 1u, 2u, 3u), vec4(p.k - 1u)));
}

fn {{ name }}_fetch(row: u32, quad: u32) -> vec4<f32> {
    let k = 4u * quad + vec4(0u, 1u, 2u, 3u);
    let at = row + k * p.{{ name }}_k_stride;
    var raw = vec4(0.0);
    {% for c in "xyzw" %}
    if k.{{ c }} < p.k { raw.{{ c }} = {{ name }}_at(at.{{ c }}); }
    {% endfor %}
    return raw;
}
{% endif %}

fn {{ name }}_floats(raw: {{ name }}_Raw) -> vec4<f32> {
{% if not packed %}
    return raw;
{% elif format.name == "f16" %}
    return vec4(unpack2x16float(raw.x), unpack2x16float(raw.y));
{% else %}
    return bitcast<vec4<f32>>((raw.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
{% endif %}
}
{% endmacro %}
