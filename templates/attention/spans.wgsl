{# The first key that each row of an explicit mask keeps, and the end of the last. A workgroup takes a row.
   Parameters: mask (its format). #}
{% extends "lib/kernel.wgsl" %}
{% import "lib/dense.wgsl" as dense %}

{% block declarations %}
{{ dense.scalars("mask", mask) }}
var<storage, read_write> spans: array<vec2<u32>>;
var<workgroup> found: array<vec2<u32>, {{ kernel.threads }}>;

fn kept(at: u32) -> bool {
{% if mask.name == "i32" %}
    return mask_bits(at) != 0u;
{% else %}
    return bitcast<u32>(mask_at(at)) != 0xff800000u;
{% endif %}
}
{% endblock %}

{% block main %}
    let start = p.mask_base + group / p.size2 / p.size1 * p.mask_stride0 + group / p.size2 % p.size1 * p.mask_stride1
        + group % p.size2 * p.mask_stride2;
    var span = vec2(p.context, 0u);
    for (var key = thread; key < p.context; key += {{ kernel.threads }}u) {
        if kept(start + key * p.mask_stride3) { span = vec2(min(span.x, key), key + 1u); }
    }
    found[thread] = span;
    workgroupBarrier();
    if thread == 0u {
        for (var i = 1u; i < {{ kernel.threads }}u; i++) { span = vec2(min(span.x, found[i].x), max(span.y, found[i].y)); }
        spans[group] = vec2(min(span.x, span.y), span.y);
    }
{% endblock %}
