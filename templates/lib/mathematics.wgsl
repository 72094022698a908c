{# More rows of the table in lib/functions.wgsl, which only the kernels that call one include.

   A device's own trigonometric and hyperbolic functions may lose half their digits, or all of them for a large
   argument, so none is used. A compiler may regroup floats, so whatever must cancel exactly is done in integers. #}
const LN_2 = 0.69314718;
const HALF_PI = 1.57079633;

fn is_finite(x: f32) -> bool { return magnitude(x) < 0x7f800000u; }
fn sign_bit(x: f32) -> u32 { return bitcast<u32>(x) & 0x80000000u; }
fn flipped(x: f32, bit: u32) -> f32 { return from_bits(bitcast<u32>(x) ^ bit); }
fn size_of(x: i32) -> u32 { return bitcast<u32>(abs(x)); }

// A float's size is significand * 2^(exponent - 150).
fn exponent(x: f32) -> u32 { return max(magnitude(x) >> 23u, 1u); }
fn significand(x: f32) -> u32 { return magnitude(x) - ((exponent(x) - 1u) << 23u); }

// x * 2^n, for a result that cannot overflow. On the bits, because `ldexp` is made of factors that can underflow.
fn scaled(x: f32, n: i32) -> f32 {
    let field = i32(magnitude(x) >> 23u);
    return select(0.0, bitcast<f32>(bitcast<i32>(x) + n * 0x800000), min(field, field + n) > 0);
}

// Integers of 64 bits are (low word, high word), and wrap around.
fn wide_sum(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> { return a + b + vec2(0u, u32(a.x + b.x < a.x)); }

fn wide_product(a: u32, b: vec2<u32>) -> vec2<u32> {
    let parts = vec2(a & 0xffffu, a >> 16u).xxyy * vec2(b.x & 0xffffu, b.x >> 16u).xyxy;
    let middle = (parts.x >> 16u) + (parts.y & 0xffffu) + (parts.z & 0xffffu);
    return vec2(a * b.x, a * b.y + parts.w + (parts.y >> 16u) + (parts.z >> 16u) + (middle >> 16u));
}

// The nearest float to a signed one.
fn wide_float(a: vec2<u32>) -> f32 {
    let size = select(a, wide_sum(~a, vec2(1u, 0u)), a.y >= 0x80000000u);
    let spare = min(countLeadingZeros(size.y), 31u);
    let top = (size.y << spare) | ((size.x >> 1u) >> (31u - spare)) | u32((size.x << spare) != 0u);
    let half = (top >> 1u) | (top & 1u);  // some drivers round twice from 2^31 on
    return flipped(select(scaled(f32(half), 33 - i32(spare)), f32(size.x), size.y == 0u), a.y & 0x80000000u);
}

// (start + i * step) * 2^scale. What is no more than the rounding of the steps is zero.
fn ramp_iiiiii(i: i32, start_low: i32, start_high: i32, step_low: i32, step_high: i32, scale: i32) -> f32 {
    let steps = wide_product(u32(i), bitcast<vec2<u32>>(vec2(step_low, step_high)));
    let y = wide_float(wide_sum(bitcast<vec2<u32>>(vec2(start_low, start_high)), steps));
    return select(scaled(y, scale), 0.0, abs(y) <= f32(i));
}

fn positive_f(x: f32) -> f32 { return x; }
fn positive_i(x: i32) -> i32 { return x; }
fn positive_b(x: Bool) -> Bool { return x; }
fn sign_f(x: f32) -> f32 { return or_nan(select(copysign_ff(1.0, x), 0.0, magnitude(x) == 0u), x); }
fn sign_i(x: i32) -> i32 { return clamp(x, -1, 1); }
// Joining the masked bits of a and b gave wrong values on DX12, so this selects.
fn copysign_ff(a: f32, b: f32) -> f32 { return from_bits(select(magnitude(a), bitcast<u32>(a) | 0x80000000u, bitcast<i32>(b) < 0)); }
fn signbit_f(x: f32) -> Bool { return i32(bitcast<u32>(x) >> 31u); }
fn isnan_f(x: f32) -> Bool { return i32(is_nan(x)); }
fn isinf_f(x: f32) -> Bool { return i32(magnitude(x) == 0x7f800000u); }
fn isfinite_f(x: f32) -> Bool { return i32(is_finite(x)); }

{% for name in ("ceil", "floor", "round", "trunc") %}
fn {{ name }}_f(x: f32) -> f32 { return select(x, copysign_ff({{ name }}(x), x), magnitude(x) < 0x4b000000u); }
fn {{ name }}_i(x: i32) -> i32 { return x; }
{% endfor %}

fn logical_not_f(x: f32) -> Bool { return 1 - to_bool_f(x); }
{% for name, operator in (("and", "&"), ("or", "|"), ("xor", "^")) %}
fn logical_{{ name }}_ff(a: f32, b: f32) -> Bool { return to_bool_f(a) {{ operator }} to_bool_f(b); }
fn logical_{{ name }}_bb(a: Bool, b: Bool) -> Bool { return a {{ operator }} b; }
{% endfor %}

fn bitwise_left_shift_ii(a: i32, b: i32) -> i32 { return select(0, a << (u32(b) & 31u), bitcast<u32>(b) < 32u); }
fn bitwise_right_shift_ii(a: i32, b: i32) -> i32 { return a >> min(bitcast<u32>(b), 31u); }

fn nextafter_ff(a: f32, b: f32) -> f32 {
    let grows = (sign_bit(a) == sign_bit(b)) & (magnitude(b) > magnitude(a));
    let next = select(bitcast<u32>(a) + select(0xffffffffu, 1u, grows), sign_bit(b) | 1u, magnitude(a) == 0u);
    let same = (bitcast<u32>(a) == bitcast<u32>(b)) | ((magnitude(a) | magnitude(b)) == 0u);
    return select(nan(), select(from_bits(next), b, same), ordered(a, b));
}

// On sizes, because drivers differ on the remainder of a negative number. As in NumPy, dividing by 0 gives 0.
fn floor_divide_ii(a: i32, b: i32) -> i32 {
    let negative = ((a ^ b) < 0) & (a != 0);
    let quotient = (size_of(a) - u32(negative)) / max(size_of(b), 1u);
    return select(bitcast<i32>(select(quotient, ~quotient, negative)), 0, b == 0);
}

fn remainder_ii(a: i32, b: i32) -> i32 { return select(a - floor_divide_ii(a, b) * b, 0, b == 0); }

// The sizes' quotient, as far as 32 bits hold it, and their remainder in b's last places, by long division.
// For a smaller a, `rest` only tells whether a is zero.
struct Division { quotient: u32, rest: u32 }

fn long_division(a: f32, b: f32) -> Division {
    let divisor = max(significand(b), 1u);
    var quotient = 0u;
    var rest = significand(a);
    var left = exponent(a) - min(exponent(a), exponent(b));
    loop {
        let bits = min(left, 8u);
        let digit = (rest << bits) / divisor;
        quotient = (quotient << bits) + digit;
        rest = (rest << bits) - digit * divisor;
        left -= bits;
        if left == 0u { break; }
    }
    if magnitude(a) < magnitude(b) { return Division(0u, magnitude(a)); }
    return Division(quotient, rest);
}

// For a quotient below 2^17, floats give it or one more. The products wrap around, and their gap does not.
fn short_remainder(a: f32, b: f32, bits: u32) -> f32 {
    let divisor = (bitcast<u32>(b) & 0x7fffffu) | 0x800000u;
    let gap = (((bitcast<u32>(a) & 0x7fffffu) | 0x800000u) << bits) - u32(abs(a) / abs(b) + 0.5) * divisor;
    let rest = min(gap, gap + divisor);
    let opposite = (bitcast<i32>(a) ^ bitcast<i32>(b)) < 0;
    let left = f32(select(rest, divisor - rest, opposite & (rest != 0u))) * from_bits((bitcast<u32>(b) & 0x7f800000u) - (23u << 23u));
    return copysign_ff(select(left, select(a, a + b, opposite & (magnitude(a) != 0u)), magnitude(a) < magnitude(b)), b);
}

fn remainder_ff(a: f32, b: f32) -> f32 {
    let bits = i32(magnitude(a) >> 23u) - i32(magnitude(b) >> 23u);
    if (bits <= 16) & ((magnitude(b) >> 23u) - 32u < 192u) { return short_remainder(a, b, u32(bits)); }
    let rest = long_division(a, b).rest;
    let opposite = (sign_bit(a) != sign_bit(b)) & (rest != 0u);
    let left = scaled(f32(select(rest, significand(b) - rest, opposite)), i32(exponent(b)) - 150);
    let y = select(left, select(a, a + b, opposite), magnitude(a) < magnitude(b));
    return select(nan(), copysign_ff(y, b), is_finite(a) & !is_nan(b) & (magnitude(b) != 0u));
}

fn floor_divide_ff(a: f32, b: f32) -> f32 {
    let exact = long_division(a, b);
    let negative = sign_bit(a) ^ sign_bit(b);
    let whole = f32(exact.quotient + u32((negative != 0u) & (exact.rest != 0u)));
    let y = select(flipped(whole, negative), a / b, exponent(a) > exponent(b) + 30u);
    let by_zero = select(flipped(infinity(), negative), nan(), (magnitude(a) == 0u) | is_nan(a));
    return select(select(nan(), y, is_finite(a) & !is_nan(b)), by_zero, magnitude(b) == 0u);
}

fn hypot_ff(a: f32, b: f32) -> f32 {
    let scale = clamp(i32(max(exponent(a), exponent(b))) - 127, -126, 126);
    let sides = vec2(scaled(a, -scale), scaled(b, -scale));
    let y = select(nan(), sqrt(dot(sides, sides)) * scaled(1.0, scale), ordered(a, b));
    return select(y, infinity(), (isinf_f(a) | isinf_f(b)) != 0);
}

fn expm1_f(x: f32) -> f32 {
    let tail = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0)));
    let near_zero = x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * tail)));
    return select(exp_f(x) - 1.0, near_zero, magnitude(x) < 0x3eb00000u);
}

// For a finite x above -1.
fn log_of_one_plus(x: f32) -> f32 {
    let q = 1.0 / (2.0 + x);
    let s = (x * q) * (x * q);
    return select(log(1.0 + x), x * (q * (2.0 + s * (2.0 / 3.0 + s * (2.0 / 5.0 + s * (2.0 / 7.0))))), abs(x) < 0.25);
}

fn log1p_f(x: f32) -> f32 {
    let y = select(select(x, log_of_one_plus(x), is_finite(x)), -infinity(), bitcast<u32>(x) == 0xbf800000u);
    return select(y, nan(), bitcast<u32>(x) > 0xbf800000u);
}

// The exponent is taken out first, so that a power of two gives it exactly.
fn log2_f(x: f32) -> f32 {
    let subnormal = magnitude(x) < 0x800000u;
    let bits = bitcast<i32>(select(x, f32(magnitude(x)), subnormal));
    let power = (bits - 0x3f400000) >> 23u;
    let rest = bitcast<f32>(bits - (power << 23u));
    let y = f32(power - select(0, 149, subnormal)) + log_of_one_plus(rest - 1.0) * 1.44269504;
    return select(select(select(x, y, is_finite(x)), -infinity(), magnitude(x) == 0u), nan(), is_negative(x));
}

fn log10_f(x: f32) -> f32 {
    let y = log_f(x) * 0.43429448;
    let whole = round(y);
    if (abs(y - whole) < 1e-5) & (abs(y) < 11.0) {  // so that 1000 gives exactly 3
        var power = 1.0;
        for (var i = 0.0; i < min(whole, 11.0); i += 1.0) { power *= 10.0; }
        return select(y, whole, bitcast<u32>(power) == bitcast<u32>(x));
    }
    return y;
}

fn logaddexp_ff(a: f32, b: f32) -> f32 {
    let top = max(a, b);
    let y = top + log_of_one_plus(exp(-min(abs(a - b), 110.0)));
    return select(nan(), select(top, y, is_finite(top)), ordered(a, b));
}

// The other exponential is negligible above 20, and the half is taken first so that nothing overflows early.
fn half_exp(size: f32) -> f32 { return exp_f(size - select(0.0, LN_2, size > 20.0)); }

fn sinh_f(x: f32) -> f32 {
    let s = x * x;
    let near_zero = x * (1.0 + s * (1.0 / 6.0 + s * (1.0 / 120.0 + s * (1.0 / 5040.0 + s * (1.0 / 362880.0)))));
    let e = half_exp(abs_f(x));
    return select(copysign_ff(select(0.5 * (e - 1.0 / e), e, abs(x) > 20.0), x), near_zero, magnitude(x) < 0x3f800000u);
}

fn cosh_f(x: f32) -> f32 {
    let e = half_exp(abs_f(x));
    return select(0.5 * (e + 1.0 / e), e, abs(x) > 20.0);
}

fn asinh_f(x: f32) -> f32 {
    let a = abs_f(x);
    let huge = a > 1e9;
    let y = log_of_one_plus(select(a + a * a / (1.0 + sqrt(1.0 + a * a)), a, huge)) + select(0.0, LN_2, huge);
    return select(x, copysign_ff(y, x), is_finite(x));
}

fn acosh_f(x: f32) -> f32 {
    let t = x - 1.0;
    let huge = x > 1e9;
    let y = log_of_one_plus(select(t + sqrt(t * (x + 1.0)), x, huge)) + select(0.0, LN_2, huge);
    return select(select(x, y, is_finite(x)), nan(), bitcast<i32>(x) < 0x3f800000);
}

fn atanh_f(x: f32) -> f32 {
    let a = abs_f(x);
    let y = select(0.5 * log_of_one_plus(2.0 * a / (1.0 - a)), infinity(), magnitude(x) == 0x3f800000u);
    return select(copysign_ff(y, x), nan(), magnitude(x) > 0x3f800000u);
}

{% include "lib/trigonometry.wgsl" %}
