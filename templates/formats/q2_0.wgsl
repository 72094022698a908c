// Q2_0: d * (2 bits - 1).
return scaled(two_bits(qs.x, 0u), two_bits(qs.y, 0u), vec2(half(d)));
