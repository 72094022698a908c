{# The maximum or the mean of each window. Parameters: function, window. #}
{% extends "nn/window.wgsl" %}

{% block output %}
    let neutral = from_bits(p.neutral);
    var total = neutral;
    for (var dy = 0u; dy < {{ window[0] }}u; dy++) {
        for (var dx = 0u; dx < {{ window[1] }}u; dx++) {
            total = {{ function.symbol }}(total, pixel(i, dy, dx, neutral));
        }
    }
{% if function.name == "add" %}
    total /= {{ window[0] * window[1] }}.0;
{% endif %}
    if p.resumes != 0u { total = {{ function.symbol }}(out[at], total); }
    out[at] = total;
{% endblock %}
