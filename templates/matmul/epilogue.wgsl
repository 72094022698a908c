{# What becomes of a finished sum. finish(starts, m, n, sum[, up]) applies the epilogue and stores the result,
   where `starts` is output_starts(batch). With `partial`, it stores the bare sums for reduce.wgsl. #}
{% import "lib/dense.wgsl" as dense %}
{% import "matmul/batch.wgsl" as batch %}

{% macro output(epilogue, axes, partial) %}
{% set addends = {} if partial else epilogue.addends %}
{% for name, format in addends.items() %}
{{ dense.scalars(name, format) }}
{% endfor %}
var<storage, read_write> out: array<f32>;

{% if partial %}
fn output_starts(slab: u32) -> vec3<u32> { return vec3(slab * p.m * p.n); }

fn finish(starts: vec3<u32>, m: u32, n: u32, sum: f32{{ ", up: f32" if epilogue.gated }}) {
    let at = starts.x + m * p.n + n;
    {% if epilogue.gated %}
    out[2u * at] = sum;
    out[2u * at + 1u] = up;
    {% else %}
    out[at] = sum;
    {% endif %}
}
{% else %}
{% if epilogue.activation %}
{% include "lib/activations.wgsl" %}

{% endif %}
{{ batch.starts(["out"] + addends | list, axes) }}
fn output_starts(batch: u32) -> vec3<u32> {
    return vec3(out_start(batch), {{ "bias_start(batch)" if epilogue.bias else "0u" }}, {{ "residual_start(batch)" if epilogue.residual else "0u" }});
}

fn finish(starts: vec3<u32>, m: u32, n: u32, sum: f32{{ ", up: f32" if epilogue.gated }}) {
    var value = sum;
    {% if epilogue.bias %}
    value += bias_at(starts.y + m * p.bias_m_stride + n * p.bias_n_stride);
    {% endif %}
    {% if epilogue.activation %}
    value = {{ epilogue.activation }}(value){{ " * up" if epilogue.gated }};
    {% endif %}
    {% if epilogue.residual %}
    value += residual_at(starts.z + m * p.residual_m_stride + n * p.residual_n_stride);
    {% endif %}
    out[starts.x + m * p.out_m_stride + n * p.out_n_stride] = value;
}
{% endif %}
{% endmacro %}
