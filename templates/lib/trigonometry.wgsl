{# The trigonometric rows of lib/mathematics.wgsl. #}

// A size as so many quarter turns, and a rest of about an eighth of a turn at most.
struct Angle { quarters: u32, rest: f32 }

// Bits 32 * i - 31 to 32 * i after the point of 2 / π.
fn two_over_pi(i: u32) -> u32 {
    let first = vec4(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u);
    let four = select(first, vec4(0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu), i >= 4u);
    let two = select(four.xy, four.zw, (i & 2u) != 0u);
    return select(two.x, two.y, (i & 1u) != 0u);
}

// Payne and Hanek's reduction: only 96 bits of 2 / π matter, since those before them give whole turns.
fn exact_angle(x: f32) -> Angle {
    let bit = exponent(x) - 120u;
    let i = bit / 32u;
    let words = vec4(two_over_pi(i + 3u), two_over_pi(i + 2u), two_over_pi(i + 1u), two_over_pi(i));
    let window = (words.yzw << vec3(bit % 32u)) | ((words.xyz >> vec3(1u)) >> vec3(31u - bit % 32u));
    let carry = wide_product(significand(x), vec2(window.x, 0u)).y;
    let turns = wide_sum(wide_product(significand(x), window.yz), vec2(carry, 0u));
    let quarters = (turns.y + 0x20000000u) >> 30u;
    return Angle(quarters, wide_float(turns - vec2(0u, quarters << 30u)) * (HALF_PI * 0x1p-62));
}

// Counted in steps of 2^-31, x and the quarter turns wrap around alike, so their difference is exact. π / 2 is
// 0xc90fdaa2 steps and a little more. A huge x, or one that leaves next to nothing, takes the long way.
fn angle(x: f32) -> Angle {
    let turns = round(min(abs(x), 131072.0) * (1.0 / HALF_PI));
    let quarters = u32(turns);
    let steps = (significand(x) << ((exponent(x) - 119u) & 31u)) - quarters * 0xc90fdaa2u;
    let rest = f32(bitcast<i32>(steps)) - turns * 0.13050474;
    if (magnitude(x) >= 0x48000000u) | (abs(rest) < 0.25 * turns) { return exact_angle(x); }
    return Angle(quarters, select(rest * 0x1p-31f, abs_f(x), quarters == 0u));
}

// The sine and the cosine of an Angle's rest.
fn sine_and_cosine(r: f32) -> vec2<f32> {
    let s = r * r;
    let sine = 1.0 + s * (-1.0 / 6.0 + s * (1.0 / 120.0 + s * (-1.0 / 5040.0 + s * (1.0 / 362880.0))));
    let cosine = 1.0 + s * (-0.5 + s * (1.0 / 24.0 + s * (-1.0 / 720.0 + s * (1.0 / 40320.0 - s * (1.0 / 3628800.0)))));
    return vec2(r * sine, cosine);
}

fn sine(quarters: u32, rest: f32) -> f32 {
    let both = sine_and_cosine(rest);
    return flipped(select(both.x, both.y, (quarters & 1u) != 0u), (quarters & 2u) << 30u);
}

fn sin_f(x: f32) -> f32 {
    let a = angle(x);
    return select(nan(), flipped(sine(a.quarters, a.rest), sign_bit(x)), is_finite(x));
}

fn cos_f(x: f32) -> f32 {
    let a = angle(x);
    return select(nan(), sine(a.quarters + 1u, a.rest), is_finite(x));
}

fn tan_f(x: f32) -> f32 {
    let a = angle(x);
    let both = sine_and_cosine(a.rest);
    let ratio = select(both, vec2(-both.y, both.x), (a.quarters & 1u) != 0u);
    return select(nan(), flipped(ratio.x / ratio.y, sign_bit(x)), is_finite(x));
}

// The angle of a point whose coordinates are not negative, not both zero, and below 2^125.
fn first_quadrant(y: f32, x: f32) -> f32 {
    let low = min(x, y);
    let high = max(x, y);
    let steep = low > 0.41421356 * high;
    let t = select(low, low - high, steep) / select(high, low + high, steep);
    let s = t * t;
    let tail = 1.0 / 9.0 + s * (-1.0 / 11.0 + s * (1.0 / 13.0 - s * (1.0 / 15.0)));
    let a = t * (1.0 + s * (-1.0 / 3.0 + s * (0.2 + s * (-1.0 / 7.0 + s * tail)))) + select(0.0, 0.5 * HALF_PI, steep);
    return select(a, HALF_PI - a, y > x);
}

fn atan_f(x: f32) -> f32 { return or_nan(copysign_ff(first_quadrant(min(abs(x), 1e30), 1.0), x), x); }

fn atan2_ff(y: f32, x: f32) -> f32 {
    let sizes = vec2(magnitude(y), magnitude(x));
    let top = max(sizes.x, sizes.y);
    var point = bitcast<vec2<f32>>(sizes) * select(1.0, 0.0625, top > 0x7d000000u);
    point = select(point, vec2<f32>(sizes), top < 0x800000u);  // subnormals, as whole numbers
    point = select(point, select(vec2(0.0), vec2(1.0), sizes == vec2(top)), top == 0x7f800000u);
    let a = select(first_quadrant(point.x, point.y), 0.0, top == 0u);
    return select(nan(), copysign_ff(select(a, 2.0 * HALF_PI - a, sign_bit(x) != 0u), y), ordered(x, y));
}

// The root is taken of each factor, so that no compiler makes 1 - x² of them.
fn other_side(x: f32) -> f32 { return sqrt(1.0 - x) * sqrt(1.0 + x); }

fn asin_f(x: f32) -> f32 {
    return select(copysign_ff(first_quadrant(abs(x), other_side(x)), x), nan(), magnitude(x) > 0x3f800000u);
}

fn acos_f(x: f32) -> f32 {
    let a = first_quadrant(other_side(x), abs(x));
    return select(select(a, 2.0 * HALF_PI - a, x < 0.0), nan(), magnitude(x) > 0x3f800000u);
}
