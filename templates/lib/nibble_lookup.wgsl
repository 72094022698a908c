{# Gives `lo` and `hi` from the nibbles of `qs`, through a codebook that maps a byte to two values.

   Looking up bytes meets bank conflicts, and looking up nibbles takes more instructions. A kernel that does
   `little_else` gives each way half of the words. A nibble's entry has the value of code 0 in its second
   byte, which `surplus` takes out. #}
{% set surplus = (format.codebook()[0, 0] | int // 256 * 0x01010100) % 2**32 %}
{% for c in "xyzw" %}
{% if little_else and c in "xz" %}
let a_{{ c }} = fields4(qs.{{ c }}, 0u, 4u, 15u);
let b_{{ c }} = fields4(qs.{{ c }}, 16u, 4u, 15u);
let values_{{ c }} = vec2(
    {% for codes in ("a_" ~ c, "b_" ~ c) %}
    {{ codebook }}[{{ codes }}.x] + 256u * ({{ codebook }}[{{ codes }}.y] + 256u * ({{ codebook }}[{{ codes }}.z] + 256u * {{ codebook }}[{{ codes }}.w])),
    {% endfor %}
) - {{ surplus }}u;
{% else %}
let codes_{{ c }} = fields4(qs.{{ c }}, 0u, 8u, 255u);
let values_{{ c }} = vec2(
    {{ codebook }}[codes_{{ c }}.x] + {{ codebook }}[codes_{{ c }}.y] * 65536u,
    {{ codebook }}[codes_{{ c }}.z] + {{ codebook }}[codes_{{ c }}.w] * 65536u);
{% endif %}
{% endfor %}
let lo = vec4(values_x, values_y);
let hi = vec4(values_z, values_w);
