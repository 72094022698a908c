{# The uniform of a kernel: a u32 for each of `names`. A float travels as its bits. #}
{% if names %}

struct Parameters { {{ names | join(": u32, ") }}: u32 }
@group(0) @binding({{ binding }}) var<uniform> p: Parameters;
{% endif %}
