{# Addresses in strided views. Strides are u32, and a negative one works by wrapping around. #}

{# NAME_address(index) is where a view's element lies, given its index in the row-major order of `rank` axes.
   The views share their sizes, so the compiler divides once for all of them. #}
{% macro addresses(names, rank) %}
{% for name in names %}
fn {{ name }}_address(index: u32) -> u32 {
    var rest = index;
    var address = p.{{ name }}_base;
    {% for axis in range(1, rank) | reverse %}
    address += rest % p.size{{ axis }} * p.{{ name }}_stride{{ axis }};
    rest /= p.size{{ axis }};
    {% endfor %}
    {% if rank %}
    address += rest * p.{{ name }}_stride0;
    {% endif %}
    return address;
}

{% endfor %}
{% endmacro %}
