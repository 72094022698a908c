// Q3_K: d * (6-bit scale - 32) * (3 bits - 4), with a scale for each 16 weights.
let codes = fields2(scales, 0u, 4u, 15u) | (fields2(scales_h, 4u * (run & 7u), 2u, 3u) << vec2(4u));
let lo = two_bits(qs.x, 0u) | bit(qh, 0u, 2u);
let hi = two_bits(qs.y, 0u) | bit(qh, 4u, 2u);
return scaled(lo, hi, half(d) * (vec2<f32>(codes) - 32.0));
