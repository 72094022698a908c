{# The patches of a convolution, written out: each output is one pixel, or zero in the padding. #}
{% extends "nn/window.wgsl" %}

{% block output %}
    var otherwise = 0.0;
    if p.resumes != 0u { otherwise = out[at]; }
    out[at] = pixel(i, 0u, 0u, otherwise);
{% endblock %}
