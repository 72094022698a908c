{# NAME_quad(at, quad) reads four elements of a (sequence, head, token, element) view, with zeros past p.NAME_size.
   `operand` says whether they lie in one vector. #}
{% import "lib/dense.wgsl" as dense %}

{% macro reader(name, operand) %}
{% set vectors = operand.kind == "aligned" and operand.format.name == "f32" %}
{% if vectors %}
var<storage, read> {{ name }}: array<vec4<f32>>;
{% else %}
{{ dense.scalars(name, operand.format) }}
{% endif %}

fn {{ name }}_quad(at: vec3<u32>, quad: u32) -> vec4<f32> {
    let row = p.{{ name }}_base + at.x * p.{{ name }}_stride0 + at.y * p.{{ name }}_stride1 + at.z * p.{{ name }}_stride2;
    let elements = 4u * quad + vec4(0u, 1u, 2u, 3u);
    let i = row + min(elements, vec4(p.{{ name }}_size - 1u)) * p.{{ name }}_stride3;
{% if vectors %}
    let values = {{ name }}[i.x / 4u];
{% else %}
    let values = vec4({{ name }}_at(i.x), {{ name }}_at(i.y), {{ name }}_at(i.z), {{ name }}_at(i.w));
{% endif %}
    return select(vec4(0.0), values, elements < vec4(p.{{ name }}_size));
}
{% endmacro %}
