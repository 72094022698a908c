// NVFP4: the doubled FP4 value times half an unsigned E4M3 scale, one for each 16 weights.
// Moved up 7 bits, E4M3 reads as an f16 that is 256 times too small, subnormals included.
{% include "lib/nibble_lookup.wgsl" %}
let codes = fields2(scales, 0u, 8u, 255u);
let scale = unpack2x16float(((codes.x & 127u) << 7u) | ((codes.y & 127u) << 23u)) * 128.0;
return scaled(lo, hi, select(scale, vec2(0.0), codes == vec2(127u)));
