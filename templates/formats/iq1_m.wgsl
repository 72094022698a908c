// IQ1_M: IQ1_S with a sign of the 1/8 for each 8 weights and a scale for each 16.
// d is spread over the top nibbles of the four 16-bit words of `scales`.
let tops = (scales >> vec2(12u)) & vec2(0x000f000fu);
let pairs = (tops | (tops >> vec2(12u))) & vec2(255u);
let word = select(scales.x, scales.y, (run & 4u) != 0u);
let steps = fields2(word, 8u * (run & 2u) + 6u * (run & 1u), 3u, 7u);
let scale = half(pairs.x | (pairs.y << 8u)) * vec2<f32>(2u * steps + 1u) * 0.125;
let codes = fields4(qs, 0u, 8u, 255u) | (fields4(qh, 0u, 4u, 7u) << vec4(8u));
let points = vec4({{ codebook }}[codes.x], {{ codebook }}[codes.y], {{ codebook }}[codes.z], {{ codebook }}[codes.w]);
return ternary_points(points, fields4(qh, 3u, 4u, 1u), scale);
