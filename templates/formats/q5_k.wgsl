// Q5_K: Q4_K with a fifth bit from qh.
let factors = k_factors(header, run);
let lo = low_nibbles(qs) | bit(qh, 0u, 4u);
let hi = high_nibbles(qs) | bit(qh, 4u, 4u);
return shifted(lo, hi, vec2(factors.x), vec2(-factors.y));
