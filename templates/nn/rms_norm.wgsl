{# out = x / sqrt(mean(x^2) + eps) * gains along each row. A thread takes four elements at a time.
   Parameters: x and gains (the operands). #}
{% extends "nn/rows.wgsl" %}
{% import "matmul/operands.wgsl" as operands %}

{% block bindings %}
{{ operands.loaders({"x": x, "gains": gains}, kernel.threads) }}
var<storage, read_write> out: array<{{ "vec4<f32>" if x.kind == "aligned" else "f32" }}>;
{% endblock %}

{% block main %}
    let row = x_row(p.x_base, group);
    var squares = 0.0;
    for (var quad = thread; 4u * quad < p.k; quad += {{ kernel.threads }}u) {
        let values = x_floats(x_fetch(row, quad));
        squares += dot(values, values);
    }
    let factor = inverseSqrt(total(thread, squares) / f32(p.k) + bitcast<f32>(p.eps));
    for (var quad = thread; 4u * quad < p.k; quad += {{ kernel.threads }}u) {
        let values = x_floats(x_fetch(row, quad)) * factor * gains_floats(gains_fetch(0u, quad));
{% if x.kind == "aligned" %}
        out[(p.out_base + group * p.k) / 4u + quad] = values;
{% else %}
    {% for c in "xyzw" %}
        if 4u * quad + {{ loop.index0 }}u < p.k { out[p.out_base + group * p.k + 4u * quad + {{ loop.index0 }}u] = values.{{ c }}; }
    {% endfor %}
{% endif %}
    }
{% endblock %}
