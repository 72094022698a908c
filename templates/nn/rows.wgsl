{# The frame of kernels that give a workgroup to each row of x, and combine its threads' values. #}
{% extends "lib/kernel.wgsl" %}

{% block declarations %}
var<workgroup> parts: array<f32, {{ kernel.threads }}>;

{% for name, step in (("total", "result + parts[i]"), ("largest", "max(result, parts[i])")) %}
fn {{ name }}(thread: u32, value: f32) -> f32 {
    workgroupBarrier();
    parts[thread] = value;
    workgroupBarrier();
    var result = parts[0];
    for (var i = 1u; i < {{ kernel.threads }}u; i++) { result = {{ step }}; }
    return result;
}

{% endfor %}
{% block bindings %}{% endblock %}
{% endblock %}
