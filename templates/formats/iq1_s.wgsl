// IQ1_S: d * (2 * scale + 1) * (grid point g ± 1/8), as (8g ± 1) with the scale over 8.
let codes = fields4(qs, 0u, 8u, 255u) | (fields4(qh, 0u, 3u, 7u) << vec4(8u));
let points = vec4({{ codebook }}[codes.x], {{ codebook }}[codes.y], {{ codebook }}[codes.z], {{ codebook }}[codes.w]);
let scale = half(d) * f32(2u * ((qh >> 12u) & 7u) + 1u) * 0.125;
return ternary_points(points, vec4(qh >> 15u), vec2(scale));
