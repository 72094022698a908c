// Q4_0: d * (nibble - 8).
return scaled(low_nibbles(qs), high_nibbles(qs), vec2(half(d)));
