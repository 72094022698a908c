{# Rounding activations to int8, and multiplying them with a Run. #}

{% macro rounding() %}
{% include "lib/max_abs.wgsl" %}

// 32 activations as signed bytes. `sums` holds the sum of all the bytes in its high half, and that of the
// first 16 in its low half.
struct Rounded { lo: vec4<u32>, hi: vec4<u32>, scale: f32, sums: i32 }

// A NaN or an infinity ends up in the scale, which carries it to the result.
fn scale_for(max_abs: u32) -> f32 { return bitcast<f32>(max_abs) * (1.0 / 127.0); }

// Adding 1.5 * 2^23 leaves the rounded integer in the low bits. The floor keeps the reciprocal finite.
fn to_bytes(values: vec4<f32>, scale: f32) -> u32 {
    let bits = bitcast<vec4<u32>>(fma(values, vec4(1.0 / max(scale, 1.2e-38)), vec4(12582912.0)));
    return (bits.x & 255u) | ((bits.y & 255u) << 8u) | ((bits.z & 255u) << 16u) | (bits.w << 24u);
}

fn dot16(a: vec4<u32>, b: vec4<u32>, start: i32) -> i32 {
    return start + dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

fn rounded(lo: vec4<u32>, hi: vec4<u32>, scale: f32) -> Rounded {
    let first = dot16(lo, vec4(0x01010101u), 0);
    return Rounded(lo, hi, scale, (dot16(hi, vec4(0x01010101u), first) << 16u) | (first & 0xffff));
}
{% endmacro %}

{# NAME_multiply_add(w, x, sum) adds 32 products to sum. `zero` is what is still to be subtracted from w's bytes.
   The weight's scale is applied before the activation's, since their product alone can overflow. #}
{% macro multiply_add(name, format, zero) %}
fn {{ name }}_multiply_add(w: Run, x: Rounded, sum: f32) -> f32 {
    let total = x.sums >> 16u;
{% if format.two_scales %}
    let first = (x.sums << 16u) >> 16u;
    var term = f32(dot16(w.lo, x.lo, -{{ zero }} * first)) * w.scale.x;
    term = fma(f32(dot16(w.hi, x.hi, -{{ zero }} * (total - first))), w.scale.y, term);
    {% if format.offsets %}
    term = fma(f32(first), w.offset.x, fma(f32(total - first), w.offset.y, term));
    {% endif %}
{% else %}
    var term = f32(dot16(w.hi, x.hi, dot16(w.lo, x.lo, -{{ zero }} * total))) * w.scale.x;
    {% if format.offsets %}
    term = fma(f32(total), w.offset.x, term);
    {% endif %}
{% endif %}
    return fma({{ "term * x.scale, w.gain" if format.wide else "term, x.scale" }}, sum);
}
{% endmacro %}
