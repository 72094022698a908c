{# The table of elementwise functions, which kernels/functions.py reads. A row is a function whose name ends in
   its arguments' types: f for f32, i for i32 and b for bool.

   WGSL leaves NaN, the infinities and arguments outside a domain to the device, so those are told by their bits. #}
{% include "lib/activations.wgsl" %}

alias Bool = i32;  // 0 or 1

// Not a constant expression, which could not be NaN or infinite.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn nan() -> f32 { return from_bits(0x7fc00000u); }
fn infinity() -> f32 { return from_bits(0x7f800000u); }
fn magnitude(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }
fn is_nan(x: f32) -> bool { return magnitude(x) > 0x7f800000u; }
fn is_negative(x: f32) -> bool { return bitcast<u32>(x) > 0x80000000u; }
fn ordered(a: f32, b: f32) -> bool { return max(magnitude(a), magnitude(b)) <= 0x7f800000u; }
fn or_nan(y: f32, x: f32) -> f32 { return select(y, x, is_nan(x)); }

fn to_f32_f(x: f32) -> f32 { return x; }
fn to_f32_i(x: i32) -> f32 { return f32(x); }
fn to_bool_f(x: f32) -> Bool { return i32(magnitude(x) != 0u); }
fn to_i32_f(x: f32) -> i32 { return select(-2147483647 - 1, i32(x), magnitude(x) < 0x4f000000u); }

fn add_ff(a: f32, b: f32) -> f32 { return a + b; }
fn add_ii(a: i32, b: i32) -> i32 { return a + b; }
fn subtract_ff(a: f32, b: f32) -> f32 { return a - b; }
fn subtract_ii(a: i32, b: i32) -> i32 { return a - b; }
fn multiply_ff(a: f32, b: f32) -> f32 { return a * b; }
fn multiply_ii(a: i32, b: i32) -> i32 { return a * b; }
fn multiply_bb(a: Bool, b: Bool) -> Bool { return a & b; }
fn divide_ff(a: f32, b: f32) -> f32 { return a / b; }
fn square_f(x: f32) -> f32 { return x * x; }
fn negative_f(x: f32) -> f32 { return from_bits(bitcast<u32>(x) ^ 0x80000000u); }
fn negative_i(x: i32) -> i32 { return -x; }
fn abs_f(x: f32) -> f32 { return from_bits(magnitude(x)); }
fn abs_i(x: i32) -> i32 { return abs(x); }
fn maximum_ff(a: f32, b: f32) -> f32 { return select(nan(), max(a, b), ordered(a, b)); }
fn maximum_ii(a: i32, b: i32) -> i32 { return max(a, b); }
fn maximum_bb(a: Bool, b: Bool) -> Bool { return a | b; }
fn minimum_ff(a: f32, b: f32) -> f32 { return select(nan(), min(a, b), ordered(a, b)); }
fn minimum_ii(a: i32, b: i32) -> i32 { return min(a, b); }
fn minimum_bb(a: Bool, b: Bool) -> Bool { return a & b; }

fn bitwise_and_ii(a: i32, b: i32) -> i32 { return a & b; }
fn bitwise_and_bb(a: Bool, b: Bool) -> Bool { return a & b; }
fn bitwise_or_ii(a: i32, b: i32) -> i32 { return a | b; }
fn bitwise_or_bb(a: Bool, b: Bool) -> Bool { return a | b; }
fn bitwise_xor_ii(a: i32, b: i32) -> i32 { return a ^ b; }
fn bitwise_xor_bb(a: Bool, b: Bool) -> Bool { return a ^ b; }
fn bitwise_invert_i(x: i32) -> i32 { return ~x; }
fn bitwise_invert_b(x: Bool) -> Bool { return x ^ 1; }

fn less_ff(a: f32, b: f32) -> Bool { return i32(ordered(a, b) & (a < b)); }
fn less_ii(a: i32, b: i32) -> Bool { return i32(a < b); }
fn less_equal_ff(a: f32, b: f32) -> Bool { return i32(ordered(a, b) & (a <= b)); }
fn less_equal_ii(a: i32, b: i32) -> Bool { return i32(a <= b); }
fn equal_ff(a: f32, b: f32) -> Bool { return i32(ordered(a, b) & (a == b)); }
fn equal_ii(a: i32, b: i32) -> Bool { return i32(a == b); }
fn not_equal_ff(a: f32, b: f32) -> Bool { return 1 - equal_ff(a, b); }
fn not_equal_ii(a: i32, b: i32) -> Bool { return i32(a != b); }
fn where_fff(mask: f32, a: f32, b: f32) -> f32 { return select(b, a, magnitude(mask) != 0u); }
fn where_fii(mask: f32, a: i32, b: i32) -> i32 { return select(b, a, magnitude(mask) != 0u); }
fn where_fbb(mask: f32, a: Bool, b: Bool) -> Bool { return select(b, a, magnitude(mask) != 0u); }

fn exp_f(x: f32) -> f32 { return or_nan(select(exp(clamp(x, -110.0, 88.73)), infinity(), x > 88.72283), x); }

fn sqrt_f(x: f32) -> f32 { return select(select(x, sqrt(x), magnitude(x) < 0x7f800000u), nan(), is_negative(x)); }

fn log_f(x: f32) -> f32 {
    // A device's log is only absolutely accurate near 1, where 2 atanh(s) converges fast, and can flush subnormals.
    let s = (x - 1.0) / (x + 1.0);
    let near_one = s * (2.0 + s * s * (2.0 / 3.0 + s * s * (2.0 / 5.0 + s * s * (2.0 / 7.0))));
    let subnormal = magnitude(x) < 0x800000u;
    let far = log(select(x, f32(magnitude(x)), subnormal)) - select(0.0, 103.27893, subnormal);
    let y = select(select(far, near_one, abs(x - 1.0) < 0.25), -infinity(), magnitude(x) == 0u);
    return select(select(x, y, magnitude(x) < 0x7f800000u), nan(), is_negative(x));
}

fn tanh_f(x: f32) -> f32 {
    let s = x * x;
    let near_zero = x * (1.0 + s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0)))));
    let far = 1.0 - 2.0 / (exp(2.0 * min(abs(x), 16.0)) + 1.0);
    return or_nan(select(select(far, -far, x < 0.0), near_zero, abs(x) < 0.3), x);
}

// C's powf. Small whole exponents are multiplied out, so that 3 ** 2 is exactly 9.
fn power_ff(a: f32, b: f32) -> f32 {
    let size = abs_f(a);
    let whole = floor(b) == b;
    var y = exp_f(b * log_f(size));
    if whole & (abs(b) < 16.0) {
        let n = u32(abs(b));
        let squared = size * size;
        let fourth = squared * squared;
        let factors = select(vec4(1.0), vec4(size, squared, fourth, fourth * fourth), (vec4(n) & vec4(1u, 2u, 4u, 8u)) != vec4(0u));
        let product = factors.x * factors.y * factors.z * factors.w;
        y = select(product, 1.0 / product, b < 0.0);
    }
    y = select(y, 1.0, magnitude(a) == 0x3f800000u);
    let odd = whole & (floor(b * 0.5) != b * 0.5);
    y = from_bits(bitcast<u32>(y) | select(0u, bitcast<u32>(a) & 0x80000000u, odd));
    let complex = is_negative(a) & (magnitude(a) < 0x7f800000u) & !whole;
    y = select(y, nan(), complex | !ordered(a, b));
    return select(y, 1.0, (magnitude(b) == 0u) | (bitcast<u32>(a) == 0x3f800000u));
}

fn relu_f(x: f32) -> f32 { return relu(x); }
fn sigmoid_f(x: f32) -> f32 { return or_nan(sigmoid(x), x); }
fn silu_f(x: f32) -> f32 { return silu(x); }
fn gelu_tanh_f(x: f32) -> f32 { return gelu(x); }

// x times the normal distribution, with erfc by formula 7.1.26 of Abramowitz and Stegun.
fn gelu_f(x: f32) -> f32 {
    let z = min(abs(x) * 0.70710678, 11.0);
    let t = 1.0 / (1.0 + 0.3275911 * z);
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(-z * z);
    return x * select(1.0 - tail, tail, x < 0.0);
}
