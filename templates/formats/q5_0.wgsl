// Q5_0: d * (5 bits - 16), the fifth bit from qh.
return scaled(low_nibbles(qs) | bit(qh, 0u, 4u), high_nibbles(qs) | bit(qh, 4u, 4u), vec2(half(d)));
