// IQ2_XS: 16 bits for 8 weights (a 9-bit grid point, 7 sign bits), and a 4-bit scale for each 16.
let words = vec4(fields2(qs.x, 0u, 16u, 0xffffu), fields2(qs.y, 0u, 16u, 0xffffu));
let codes = words & vec4(511u);
let lo = vec4({{ codebook }}[codes.x], {{ codebook }}[codes.y]);
let hi = vec4({{ codebook }}[codes.z], {{ codebook }}[codes.w]);
let scale = half(d) * (vec2<f32>(fields2(scales, 0u, 4u, 15u)) + 0.5) * 0.25;
return with_signs(lo, hi, even_parity(words >> vec4(9u)), scale);
