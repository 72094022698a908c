{# LoRA adds x @ A.T @ B.T to a matmul. A row of `shrunk` is a vector whose first element is the number of the
   token's adapter, and then its x @ A.T. `expansion` has each adapter's B. #}

{# Four of an adapter's weights. #}
{% macro floats(format, bits) -%}
{% if format.name == "bf16" -%}
bitcast<vec4<f32>>(({{ bits }}.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u))
{%- else -%}
{{ bits }}
{%- endif %}
{%- endmacro %}

{# low_rank_sum(m, n) is what the token's adapter adds to an output. With two ranks it is a vec2, of the gate's
   and up's, whose columns of B lie side by side. #}
{% macro sum(low_rank) %}
{% set narrow = low_rank.format.name == "bf16" %}
var<storage, read> shrunk: array<vec4<f32>>;
var<storage, read> expansion: array<vec4<{{ "u32" if narrow else "f32" }}>>;

fn eight_ranks(token: u32, row: u32, i: u32) -> vec4<f32> {
{% if narrow %}
    let both = expansion[row + i];
    let low = both.xy;
    let high = both.zw;
{% else %}
    let low = expansion[2u * (row + i)];
    let high = expansion[2u * (row + i) + 1u];
{% endif %}
    return {{ floats(low_rank.format, "low") }} * shrunk[token + 2u * i + 1u]
        + {{ floats(low_rank.format, "high") }} * shrunk[token + 2u * i + 2u];
}

fn low_rank_sum(m: u32, n: u32) -> {{ "vec2<f32>" if low_rank.ranks[1:] else "f32" }} {
    let token = (p.shrunk_base + m * p.shrunk_m_stride + n * p.shrunk_n_stride) / 4u;
    var row = (p.expansion_base + m * p.expansion_m_stride + n * p.expansion_n_stride) / 8u;
{% if low_rank.several %}
    row += u32(shrunk[token].x) * (p.adapter_stride / 8u);
{% endif %}
{% for rank in low_rank.ranks %}
    {% set first, part = low_rank.ranks[:loop.index0] | sum // 8, loop.index0 %}
    var sum{{ part }} = vec4(0.0);
    {% if rank <= 48 %}
        {% for i in range(first, first + rank // 8) %}
    sum{{ part }} += eight_ranks(token, row, {{ i }}u);
        {% endfor %}
    {% else %}
    for (var i = {{ first }}u; i < {{ first + rank // 8 }}u; i++) { sum{{ part }} += eight_ranks(token, row, i); }
    {% endif %}
{% endfor %}
    return {{ "vec2(dot(sum0, vec4(1.0)), dot(sum1, vec4(1.0)))" if low_rank.ranks[1:] else "dot(sum0, vec4(1.0))" }};
}
{% endmacro %}
