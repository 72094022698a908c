{# Reading and writing tensors that are not quantized, four elements at a time. `access` is an Access from
   kernels/movement.py. Where its kind is "vector", the four are the aligned vector that holds the first address. #}

{% macro conversions() %}
// On the bits, because WGSL's own conversions may flush subnormals, and leave rounding and overflow open.
fn from_f16(bits: vec4<u32>) -> vec4<f32> {
    let size = bits & vec4(0x7fffu);
    let normal = (size << vec4(13u)) + select(vec4(0x38000000u), vec4(0x70000000u), size >= vec4(0x7c00u));
    let subnormal = bitcast<vec4<u32>>(vec4<f32>(size) * 0x1p-24f);
    return bitcast<vec4<f32>>(select(normal, subnormal, size < vec4(0x400u)) | ((bits ^ size) << vec4(16u)));
}

fn to_f16(x: vec4<f32>) -> vec4<u32> {
    let size = bitcast<vec4<u32>>(x) & vec4(0x7fffffffu);
    let normal = (size - 0x37fff001u + ((size >> vec4(13u)) & vec4(1u))) >> vec4(13u);
    let subnormal = vec4<u32>(round(abs(x) * 0x1p24f));
    let rounded = select(min(normal, vec4(0x7c00u)), subnormal, size < vec4(0x38800000u));
    return select(rounded, vec4(0x7e00u), size > vec4(0x7f800000u)) | ((bitcast<vec4<u32>>(x) ^ size) >> vec4(16u));
}

fn from_bf16(bits: vec4<u32>) -> vec4<f32> { return bitcast<vec4<f32>>(bits << vec4(16u)); }

fn to_bf16(x: vec4<f32>) -> vec4<u32> {
    let bits = bitcast<vec4<u32>>(x);
    let rounded = (bits + 0x7fffu + ((bits >> vec4(16u)) & vec4(1u))) >> vec4(16u);
    return select(rounded, vec4(0x7fc0u), (bits & vec4(0x7fffffffu)) > vec4(0x7f800000u));
}

fn from_f32(bits: vec4<u32>) -> vec4<f32> { return bitcast<vec4<f32>>(bits); }
fn to_f32(x: vec4<f32>) -> vec4<u32> { return bitcast<vec4<u32>>(x); }
fn from_i32(bits: vec4<u32>) -> vec4<i32> { return bitcast<vec4<i32>>(bits); }
fn to_i32(x: vec4<i32>) -> vec4<u32> { return bitcast<vec4<u32>>(x); }
fn from_bool(bits: vec4<u32>) -> vec4<i32> { return from_i32(bits); }
fn to_bool(x: vec4<i32>) -> vec4<u32> { return to_i32(x); }
{% endmacro %}

{# NAME_bits(at) is the elements as stored, and NAME_values(at) their values: i32 for i32 and bool, and else f32. #}
{% macro reader(name, access) %}
{% set narrow = access.format.block_bytes == 2 %}
{% if access.kind == "counter" %}
fn {{ name }}_bits(at: vec4<u32>) -> vec4<u32> { return at; }
{% elif access.kind == "vector" and narrow %}
var<storage, read> {{ name }}: array<vec2<u32>>;

fn {{ name }}_bits(at: vec4<u32>) -> vec4<u32> {
    return ({{ name }}[at.x / 4u].xxyy >> vec4(0u, 16u, 0u, 16u)) & vec4(0xffffu);
}
{% elif access.kind == "vector" %}
var<storage, read> {{ name }}: array<vec4<u32>>;

fn {{ name }}_bits(at: vec4<u32>) -> vec4<u32> { return {{ name }}[at.x / 4u]; }
{% else %}
var<storage, read> {{ name }}: array<u32>;

fn {{ name }}_bits(at: vec4<u32>) -> vec4<u32> {
    let i = at{{ " / 2u" if narrow }};
    {% if access.kind == "repeated" %}
    let words = vec4({{ name }}[i.x]);
    {% else %}
    let words = vec4({{ name }}[i.x], {{ name }}[i.y], {{ name }}[i.z], {{ name }}[i.w]);
    {% endif %}
    {% if narrow %}
    return (words >> (at % 2u * 16u)) & vec4(0xffffu);
    {% else %}
    return words;
    {% endif %}
}
{% endif %}

fn {{ name }}_values(at: vec4<u32>) -> vec4<{{ access.type }}> { return from_{{ access.format.name }}({{ name }}_bits(at)); }
{% endmacro %}

{# store(at, inside, bits) writes the elements that are `inside` to `out`. A vector follows its first element. #}
{% macro writer(access) %}
{% set narrow = access.format.block_bytes == 2 %}
{% if access.kind == "vector" %}
var<storage, read_write> out: array<{{ "vec2" if narrow else "vec4" }}<u32>>;
{% else %}
var<storage, read_write> out: array<{{ "atomic<u32>" if narrow else "u32" }}>;
{% endif %}

fn store(at: vec4<u32>, inside: vec4<bool>, bits: vec4<u32>) {
{% if access.kind == "vector" %}
    if inside.x { out[at.x / 4u] = {{ "bits.xz | (bits.yw << vec2(16u))" if narrow else "bits" }}; }
{% elif narrow %}
    // Two threads can share a word.
    let shift = at % 2u * 16u;
    {% for c in "xyzw" %}
    if inside.{{ c }} {
        atomicAnd(&out[at.{{ c }} / 2u], ~(0xffffu << shift.{{ c }}));
        atomicOr(&out[at.{{ c }} / 2u], bits.{{ c }} << shift.{{ c }});
    }
    {% endfor %}
{% else %}
    {% for c in "xyzw" %}
    if inside.{{ c }} { out[at.{{ c }}] = bits.{{ c }}; }
    {% endfor %}
{% endif %}
}
{% endmacro %}

{# A function of lib/functions.wgsl, applied to each component of its vector arguments. #}
{% macro each(function, arguments) -%}
vec4({% for c in "xyzw" %}{{ function }}({{ arguments | join("." ~ c ~ ", ") }}.{{ c }}){{ ", " if not loop.last }}{% endfor %})
{%- endmacro %}
