{# Gives `lo` and `hi` from the nibbles of `qs`, through a code book that maps a byte to two values. #}
{% for c in "xyzw" %}
let codes_{{ c }} = fields4(qs.{{ c }}, 0u, 8u, 255u);
let values_{{ c }} = vec2(
    {{ book }}[codes_{{ c }}.x] + {{ book }}[codes_{{ c }}.y] * 65536u,
    {{ book }}[codes_{{ c }}.z] + {{ book }}[codes_{{ c }}.w] * 65536u);
{% endfor %}
let lo = vec4(values_x, values_y);
let hi = vec4(values_z, values_w);
