{# rms_norm(x), and its product with a router's matrix `a`, for few tokens. The workgroups of a token are those of
   shrink.wgsl, and each also stores its share of `normed`. Parameters: those of shrink.wgsl, biased. #}
{% extends "matmul/shrink.wgsl" %}

{% block buffers %}
{% if biased %}
var<storage, read> bias: array<f32>;
{% endif %}
var<storage, read_write> normed: array<vec4<f32>>;
{% endblock %}

{% block adapter %}
    let adapter = 0u;
{% endblock %}

{% block results %}
    let factor = inverseSqrt(total({{ ranks }}u) / f32(p.k) + bitcast<f32>(p.eps));
    if thread < {{ ranks }}u { out[token * p.rank + first + thread] = total(thread) * factor{{ " + bias[first + thread]" if biased }}; }
    for (var quad = group / p.m * {{ width }}u + thread; quad < quads; quad += p.rank * {{ width // ranks }}u) {
        normed[token * quads + quad] = x_quad(token, quad) * factor * norm_quad(0u, quad);
    }
{% endblock %}
