// Q5_1: d * 5 bits + m, the fifth bit from qh.
let factors = unpack2x16float(dm);
let lo = low_nibbles(qs) | bit(qh, 0u, 4u);
let hi = high_nibbles(qs) | bit(qh, 4u, 4u);
return shifted(lo, hi, vec2(factors.x), vec2(factors.y));
