{# One layer of a KV cache, ordered (slot, KV head, key or value). A row holds one head in octets of 8 elements,
   padded with zeros. A Q8_0 row has a byte an element, biased by 128, and then an f16 scale for each 32.

   Every stored value is finite: where one would not be, it is zero and its key is NaN. A query that sees the
   token then gets NaN, and one that does not can give it a weight of zero, which matrix units need.

   Needs: heads, access. #}
const OCTETS = {{ heads.octets }}u;
const ROW = {{ heads.row_elements }}u;

struct Octet { lo: vec4<f32>, hi: vec4<f32> }

// The value's row is the next one.
fn key_row(slot: u32, kv_head: u32) -> u32 { return (slot * p.kv_heads + kv_head) * 2u * ROW; }

fn dot8(a: Octet, b: Octet, sum: f32) -> f32 {
    let half = fma(a.lo.w, b.lo.w, fma(a.lo.z, b.lo.z, fma(a.lo.y, b.lo.y, fma(a.lo.x, b.lo.x, sum))));
    return fma(a.hi.w, b.hi.w, fma(a.hi.z, b.hi.z, fma(a.hi.y, b.hi.y, fma(a.hi.x, b.hi.x, half))));
}

fn scaled(a: Octet, factor: f32) -> Octet { return Octet(a.lo * factor, a.hi * factor); }

fn plus_scaled(sum: Octet, a: Octet, factor: f32) -> Octet {
    return Octet(fma(a.lo, vec4(factor), sum.lo), fma(a.hi, vec4(factor), sum.hi));
}

// As bits, because `max` on floats would swallow a NaN.
fn max_abs_bits(a: Octet) -> u32 {
    let bits = max(bitcast<vec4<u32>>(a.lo) & vec4(0x7fffffffu), bitcast<vec4<u32>>(a.hi) & vec4(0x7fffffffu));
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

fn to_f16(a: Octet) -> vec4<u32> {
    return vec4(pack2x16float(a.lo.xy), pack2x16float(a.lo.zw), pack2x16float(a.hi.xy), pack2x16float(a.hi.zw));
}

{% if heads.dtype == "f32" %}
var<storage, {{ access }}> cache: array<vec4<u32>>;
alias Stored = Octet;

fn fetch(row: u32, octet: u32) -> Stored {
    return Octet(bitcast<vec4<f32>>(cache[row + 2u * octet]), bitcast<vec4<f32>>(cache[row + 2u * octet + 1u]));
}

fn floats(stored: Stored) -> Octet { return stored; }
{% elif heads.dtype == "f16" %}
var<storage, {{ access }}> cache: array<vec4<u32>>;
alias Stored = vec4<u32>;

fn fetch(row: u32, octet: u32) -> Stored { return cache[row + octet]; }

fn floats(stored: Stored) -> Octet {
    return Octet(
        vec4(unpack2x16float(stored.x), unpack2x16float(stored.y)),
        vec4(unpack2x16float(stored.z), unpack2x16float(stored.w)));
}
{% else %}
var<storage, {{ access }}> cache: array<vec2<u32>>;
alias Stored = vec3<u32>;  // the bytes, and the scale

fn fetch(row: u32, octet: u32) -> Stored {
    let scales = cache[row + OCTETS + octet / 16u][octet / 8u % 2u];
    return vec3(cache[row + octet], scales >> (octet / 4u % 2u * 16u));
}

// ORing a byte into the mantissa of 2^23 is faster than a conversion.
fn signed_bytes(word: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(((vec4(word) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u)) | vec4(0x4b000000u)) - 8388736.0;
}

fn floats(stored: Stored) -> Octet {
    return scaled(Octet(signed_bytes(stored.x), signed_bytes(stored.y)), unpack2x16float(stored.z).x);
}
{% endif %}
{% if access == "read_write" and heads.dtype == "f32" %}

fn store_octets(row: u32, octet: u32, key: Octet, value: Octet) {
    let bad = max_abs_bits(value) >= 0x7f800000u;
    cache[row + 2u * octet] = select(bitcast<vec4<u32>>(key.lo), vec4(0x7fc00000u), bad);
    cache[row + 2u * octet + 1u] = bitcast<vec4<u32>>(key.hi);
    cache[row + ROW + 2u * octet] = select(bitcast<vec4<u32>>(value.lo), vec4(0u), bad);
    cache[row + ROW + 2u * octet + 1u] = select(bitcast<vec4<u32>>(value.hi), vec4(0u), bad);
}
{% elif access == "read_write" and heads.dtype == "f16" %}

fn store_octets(row: u32, octet: u32, key: Octet, value: Octet) {
    let bad = max(max_abs_bits(key), max_abs_bits(value)) > bitcast<u32>(65504.0f);
    cache[row + octet] = select(to_f16(key), vec4(0x7e007e00u), bad);
    cache[row + ROW + octet] = select(to_f16(value), vec4(0u), bad);
}
{% endif %}
