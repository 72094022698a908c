// Q2_K: d * scale * 2 bits - dmin * minimum. Each 16 weights have a byte: scale low, minimum high.
let factors = unpack2x16float(dm);
let scale = factors.x * vec2<f32>(fields2(scales, 0u, 8u, 15u));
let offset = -factors.y * vec2<f32>(fields2(scales, 4u, 8u, 15u));
return shifted(two_bits(qs.x, 0u), two_bits(qs.y, 0u), scale, offset);
