// MXFP4: the doubled FP4 value times 2^(e - 128), as two factors that cannot overflow or be subnormal.
{% include "lib/nibble_lookup.wgsl" %}
let factors = bitcast<vec2<f32>>((vec2(e >> 1u, e - (e >> 1u)) + 63u) << vec2(23u));
return Run(lo, hi, vec2(factors.x), vec2(0.0), factors.y);
