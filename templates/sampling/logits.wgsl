{# A loop over the logits of a workgroup's part, with several loads in flight. Its body sees `id` and `logit`. #}
{% macro each_logit(kernel) %}
    for (var first = ids.x + thread; first < ids.y; first += {{ kernel.unroll * kernel.threads }}u) {
{% for u in range(kernel.unroll) %}
        let loaded{{ u }} = logits[row * p.vocabulary + min(first + {{ u * kernel.threads }}u, ids.y - 1u)];
{% endfor %}
{% for u in range(kernel.unroll) %}
        if first + {{ u * kernel.threads }}u < ids.y {
            let id = first + {{ u * kernel.threads }}u;
            let logit = loaded{{ u }};
{{ caller() | indent(4, true) }}
        }
{% endfor %}
    }
{% endmacro %}
