// MXFP4: the doubled FP4 value times 2^(e - 128), as two factors that cannot overflow or be subnormal.
// The magnitudes 0 to 7 stand for 0, 1, 2, 3, 4, 6, 8 and 12. Working that out is faster than looking it up.
let beyond_four = qs & (((qs >> vec4(2u)) & vec4(0x11111111u)) * 3u);
let sizes = (qs & vec4(0x77777777u)) + beyond_four + (beyond_four & (beyond_four * 2u) & vec4(0x22222222u));
{% for half, part, sign in (("lo", "low", 3), ("hi", "high", 7)) %}
let {{ half }}_signs = (qs >> vec4({{ sign }}u)) & vec4(0x01010101u);
let {{ half }} = ({{ part }}_nibbles(sizes) ^ (0x10101010u - {{ half }}_signs)) + {{ half }}_signs;  // 16 ± the size
{% endfor %}
let factors = bitcast<vec2<f32>>((vec2(e >> 1u, e - (e >> 1u)) + 63u) << vec2(23u));
return Run(lo, hi, vec2(factors.x), vec2(0.0), factors.y);
