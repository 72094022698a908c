// Q1_0: d for a set bit and -d for a clear one, as d * (2 * bit - 1).
return scaled(bit(qs, 0u, 1u), bit(qs, 4u, 1u), vec2(half(d)));
