// IQ3_XXS: eight grid points of 4 weights, 7 sign bits for each 8 weights, and a 4-bit scale.
let a = fields4(qs.x, 0u, 8u, 255u);
let b = fields4(qs.y, 0u, 8u, 255u);
let lo = vec4({{ codebook }}[a.x], {{ codebook }}[a.y], {{ codebook }}[a.z], {{ codebook }}[a.w]);
let hi = vec4({{ codebook }}[b.x], {{ codebook }}[b.y], {{ codebook }}[b.z], {{ codebook }}[b.w]);
let scale = half(d) * (f32(signs >> 28u) + 0.5) * 0.5;
return with_signs(lo, hi, even_parity(fields4(signs, 0u, 7u, 127u)), vec2(scale));
