// Q4_K: d * scale * nibble - dmin * minimum.
let factors = k_factors(header, run);
return shifted(low_nibbles(qs), high_nibbles(qs), vec2(factors.x), vec2(-factors.y));
