{# The uniform of a kernel. `types` maps its members' names to their types. #}
{% if types %}

struct Parameters { {{ types.items() | map("join", ": ") | join(", ") }} }
@group(0) @binding({{ binding }}) var<uniform> p: Parameters;
{% endif %}
