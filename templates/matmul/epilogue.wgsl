{# What becomes of a finished sum. `starts` is output_starts(batch).

   result(starts, m, n, sum)    the value of an output
   store(starts, m, n, value)   stores it
   finish(starts, m, n, sum)    both

   A gated matmul's `sum` is a vec2 of the gate's and up's. With `partial`, the bare sums are stored for
   reduce.wgsl. With `quads`, `result` takes the sums of four neighbouring columns, and `store` their values. #}
{% import "lib/dense.wgsl" as dense %}
{% import "matmul/batch.wgsl" as batch %}
{% import "matmul/low_rank.wgsl" as lora %}

{% macro output(epilogue, axes, partial, experts=false, quads=false) %}
alias Sum = {{ "vec2<f32>" if epilogue.gated else "f32" }};

{% if partial %}
var<storage, read_write> out: array<Sum>;

fn output_starts(slab: u32) -> vec4<u32> { return vec4(slab * p.m * p.n); }

fn result(starts: vec4<u32>, m: u32, n: u32, sum: Sum) -> Sum { return sum; }

fn store(starts: vec4<u32>, m: u32, n: u32, value: Sum) { out[starts.x + m * p.n + n] = value; }
{% else %}
{% set Value = "vec4<f32>" if quads else "f32" %}
{% for name, format in epilogue.addends.items() %}
    {% if quads %}
var<storage, read> {{ name }}: array<vec4<f32>>;

fn {{ name }}_at(i: u32) -> vec4<f32> { return {{ name }}[i / 4u]; }
    {% else %}
{{ dense.scalars(name, format) }}
    {% endif %}
{% endfor %}
{% if epilogue.low_rank %}
{{ lora.sum(epilogue.low_rank) }}
{% endif %}
var<storage, read_write> out: array<{{ Value }}>;

{% if epilogue.activation %}
{% include "lib/activations.wgsl" %}

{% endif %}
{{ batch.starts(["out"] + epilogue.addends | list, axes) }}
fn output_starts(batch: u32) -> vec4<u32> {
    return vec4(
        out_start(batch),
        {{ "bias_start(batch)" if epilogue.bias else "0u" }},
        {{ "up_bias_start(batch)" if epilogue.up_bias else "0u" }},
        {{ "residual_start(batch)" if epilogue.residual else "0u" }});
}

fn result(starts: vec4<u32>, m: u32, n: u32, sum: {{ "array<vec4<f32>, 2>" if quads and epilogue.gated else Value if quads else "Sum" }}) -> {{ Value }} {
    {% if epilogue.gated %}
    var value = sum[0];
    var multiplier = sum[1];
    {% else %}
    var value = sum;
    {% endif %}
    {% if epilogue.low_rank and epilogue.gated %}
    let added = low_rank_sum(m, n);
    value += added.x;
    multiplier += added.y;
    {% elif epilogue.low_rank %}
    value += low_rank_sum(m, n);
    {% endif %}
    {% if epilogue.bias %}
    value += bias_at(starts.y + m * p.bias_m_stride + n * p.bias_n_stride);
    {% endif %}
    {% if epilogue.up_bias %}
    multiplier += up_bias_at(starts.z + m * p.up_bias_m_stride + n * p.up_bias_n_stride);
    {% endif %}
    {% for c in ((".x", ".y", ".z", ".w") if quads else ("",)) %}
        {% if epilogue.activation == "swiglu_oai" %}
    value{{ c }} = oai_gate(value{{ c }}) * oai_up(multiplier{{ c }});
        {% elif epilogue.activation %}
    value{{ c }} = {{ epilogue.activation }}(value{{ c }}){{ " * multiplier" ~ c if epilogue.gated }};
        {% endif %}
    {% endfor %}
    {% if epilogue.residual %}
    value += residual_at(starts.w + m * p.residual_m_stride + n * p.residual_n_stride);
    {% endif %}
    {% set Bits = "vec4<u32>" if quads else "u32" %}
    return {{ "bitcast<%s>(bitcast<%s>(value) | %s(nan_bits))" % (Value, Bits, Bits) if experts else "value" }};
}

fn store(starts: vec4<u32>, m: u32, n: u32, value: {{ Value }}) {
    {% set at = "starts.x + %s * p.out_m_stride + n * p.out_n_stride" % ("pair_at(m)" if experts else "m") %}
    out[{{ "(%s) / 4u" % at if quads else at }}] = value;
}
{% endif %}
{% if not quads %}

fn finish(starts: vec4<u32>, m: u32, n: u32, sum: Sum) { store(starts, m, n, result(starts, m, n, sum)); }
{% endif %}
{% endmacro %}
