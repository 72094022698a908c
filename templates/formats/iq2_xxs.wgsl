// IQ2_XXS: four grid points of 8 weights, 7 sign bits for each, and a 4-bit scale.
let codes = fields4(qs.x, 0u, 8u, 255u);
let lo = vec4({{ codebook }}[codes.x], {{ codebook }}[codes.y]);
let hi = vec4({{ codebook }}[codes.z], {{ codebook }}[codes.w]);
let scale = half(d) * (f32(qs.y >> 28u) + 0.5) * 0.25;
return with_signs(lo, hi, even_parity(fields4(qs.y, 0u, 7u, 127u)), vec2(scale));
