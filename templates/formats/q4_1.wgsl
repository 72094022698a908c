// Q4_1: d * nibble + m.
let factors = unpack2x16float(dm);
return shifted(low_nibbles(qs), high_nibbles(qs), vec2(factors.x), vec2(factors.y));
