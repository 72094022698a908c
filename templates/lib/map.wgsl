{# out = an expression of strided views of one shape, element by element. A thread takes `vectors` groups of four
   neighbours, and loads them all before it computes any.

   The expression's values are v0, v1 and so on: the inputs, the constants, and then the result of each call. The
   last is stored. With no call, that is a copy, or a conversion among the float formats.
   Parameters: expression, inputs and out (how each is accessed), rank, vectors. #}
{% extends "lib/kernel.wgsl" %}
{% import "lib/elements.wgsl" as elements %}
{% import "lib/strided.wgsl" as strided %}
{% set names = kernel.names %}

{% block declarations %}
{% if expression.calls %}
{% for table in kernel.tables %}
{% include table %}
{% endfor %}
{% endif %}

{{ elements.conversions() }}
{% for name, access in names.items() %}
{{ elements.reader(name, access) }}
{% endfor %}
{{ elements.writer(out) }}
{{ strided.addresses(names | list + ["out"], rank) }}
{% for name, access in dict(names, out=out).items() %}
fn {{ name }}_at(index: vec4<u32>) -> vec4<u32> {
    {% if access.kind in ("scalars", "counter") %}
    return {{ elements.each(name ~ "_address", ["index"]) }};
    {% else %}
    return vec4({{ name }}_address(index.x));
    {% endif %}
}

{% endfor %}
fn compute({% for name in names %}{{ name }}_raw: vec4<u32>, {% endfor %}) -> vec4<u32> {
{% if kernel.variant == "copy" %}
    return in0_raw;
{% else %}
    {% for name, access in names.items() %}
    let v{{ loop.index0 }} = from_{{ access.format.name }}({{ name }}_raw);
    {% endfor %}
    {% for type in expression.constants %}
    let v{{ names | length + loop.index0 }} = from_{{ type }}(vec4(p.constant{{ loop.index0 }}));
    {% endfor %}
    {% set first = names | length + expression.constants | length %}
    {% for call in expression.calls %}
    let v{{ first + loop.index0 }} = {{ elements.each(call.function.symbol, call.names) }};
    {% endfor %}
    return to_{{ out.format.name }}(v{{ first + expression.calls | length - 1 }});
{% endif %}
}
{% endblock %}

{% block main %}
    let last = p.count - 1u;
{% for j in range(vectors) %}
    let wanted{{ j }} = 4u * ((group * {{ vectors }}u + {{ j }}u) * {{ kernel.threads }}u + thread) + vec4(0u, 1u, 2u, 3u);
    let index{{ j }} = min(wanted{{ j }}, vec4(last));
    {% for name in names %}
    let {{ name }}_{{ j }} = {{ name }}_bits({{ name }}_at(index{{ j }}));
    {% endfor %}
{% endfor %}
{% for j in range(vectors) %}
    store(out_at(index{{ j }}), wanted{{ j }} <= vec4(last), compute({% for name in names %}{{ name }}_{{ j }}, {% endfor %}));
{% endfor %}
{% endblock %}
