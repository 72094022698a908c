// IQ4_NL: d * the codebook's value for a nibble.
{% include "lib/nibble_lookup.wgsl" %}
return scaled(lo, hi, vec2(half(d)));
