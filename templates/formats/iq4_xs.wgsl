// IQ4_XS: IQ4_NL with a 6-bit scale a run. The header is d, the scales' high bits, then their nibbles.
{% include "lib/nibble_lookup.wgsl" %}
let code = ((header.y >> (4u * (run & 7u))) & 15u) | (((header.x >> (16u + 2u * (run & 7u))) & 3u) << 4u);
return scaled(lo, hi, vec2(half(header.x) * (f32(code) - 32.0)));
