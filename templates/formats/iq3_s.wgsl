// IQ3_S: a 9-bit grid point for 4 weights, a sign bit a weight, and a 4-bit scale.
let a = fields4(qs.x, 0u, 8u, 255u) | (fields4(qh, 0u, 1u, 1u) << vec4(8u));
let b = fields4(qs.y, 0u, 8u, 255u) | (fields4(qh, 4u, 1u, 1u) << vec4(8u));
let lo = vec4({{ codebook }}[a.x], {{ codebook }}[a.y], {{ codebook }}[a.z], {{ codebook }}[a.w]);
let hi = vec4({{ codebook }}[b.x], {{ codebook }}[b.y], {{ codebook }}[b.z], {{ codebook }}[b.w]);
let scale = half(d) * f32(2u * ((scales >> (4u * (run & 7u))) & 15u) + 1u);
return with_signs(lo, hi, fields4(signs, 0u, 8u, 255u), vec2(scale));
