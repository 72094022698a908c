// Q6_K: d * signed byte scale * (6 bits - 32), with a scale for each 16 weights.
let scale = bitcast<vec2<i32>>(vec2(scales << 24u, scales << 16u)) >> vec2(24u);
let lo = low_nibbles(qs) | two_bits(qh.x, 4u);
let hi = high_nibbles(qs) | two_bits(qh.y, 4u);
return scaled(lo, hi, half(d) * vec2<f32>(scale));
