// IQ2_S: a 10-bit grid point for 8 weights, a sign bit a weight, and a 4-bit scale for each 16.
let codes = fields4(qs, 0u, 8u, 255u) | (fields4(qh, 0u, 2u, 3u) << vec4(8u));
let lo = vec4({{ codebook }}[codes.x], {{ codebook }}[codes.y]);
let hi = vec4({{ codebook }}[codes.z], {{ codebook }}[codes.w]);
let scale = half(d) * (vec2<f32>(fields2(scales, 0u, 4u, 15u)) + 0.5) * 0.25;
return with_signs(lo, hi, fields4(signs, 0u, 8u, 255u), scale);
