{# NAME_start(batch) is where an operand's matrix starts: its base, and its stride along each batch axis. #}
{% macro starts(names, axes) %}
{% for name in names %}
fn {{ name }}_start(batch: u32) -> u32 {
    var rest = batch;
    var start = p.{{ name }}_base;
    {% for axis in range(1, axes) | reverse %}
    start += rest % p.size{{ axis }} * p.{{ name }}_stride{{ axis }};
    rest /= p.size{{ axis }};
    {% endfor %}
    return start{% if axes %} + rest * p.{{ name }}_stride0{% endif %};
}

{% endfor %}
{% endmacro %}
