{# How the threads share the copying of an operand's tile to shared memory (see Stage in kernels/staged.py).

   A tile is cut along K into chunks, which one thread loads at a time. For its turn i, a thread has
   NAME_atI, the chunk's (row, place along K) in the tile; NAME_indexI, that row in the operand; and
   NAME_rowI, where the row starts. #}

{% macro places(stage, threads) %}
{% set name = stage.name %}
{% for i in range(stage.turns) %}
    {% set chunk = name ~ "_chunk" ~ i %}
    let {{ chunk }} = thread + {{ i * threads }}u;
    {% if stage.operand.patched %}
    let {{ name }}_at{{ i }} = vec2(
        {{ chunk }} / {{ 8 * stage.chunks }}u * 8u + {{ chunk }} / 8u % 4u + ({{ chunk }} & 4u),
        {{ chunk }} / 32u % {{ stage.chunks // 4 }}u * 4u + {{ chunk }} % 4u);
    {% elif stage.along_k %}
    let {{ name }}_at{{ i }} = vec2({{ chunk }} / {{ stage.chunks }}u, {{ chunk }} % {{ stage.chunks }}u);
    {% else %}
    let {{ name }}_at{{ i }} = vec2({{ chunk }} % {{ stage.rows }}u, {{ chunk }} / {{ stage.rows }}u);
    {% endif %}
    {% if name == "x" %}
    let x_index{{ i }} = x_index(min(m0 + x_at{{ i }}.x, m1 - 1u));
    {% else %}
    let {{ name }}_index{{ i }} = min(n0 + {{ name }}_at{{ i }}.x, p.n - 1u);
    {% endif %}
    let {{ name }}_row{{ i }} = {{ name }}_row({{ name }}_start(batch), {{ name }}_index{{ i }});
{% endfor %}
{% endmacro %}

{# The condition, if one is needed, that a thread has a chunk in its turn i. #}
{% macro if_dealt(stage, i, threads) -%}
{{ "if %s_chunk%d < %du " % (stage.name, i, stage.size) if stage.size < (i + 1) * threads }}
{%- endmacro %}

{# The place along K, in chunks, of turn i of the tile that starts at k. #}
{% macro chunk(stage, i, k) -%}
{{ k }} / {{ stage.chunk }}u + {{ stage.name }}_at{{ i }}.y
{%- endmacro %}

{% macro fetch(stage, i, k) -%}
{% if stage.operand.patched -%}
{{ stage.name }}[{{ stage.name }}_row{{ i }} + patch_offset({{ stage.name }}_at{{ i }}.y) + {{ k }}{{ " / 2u" if stage.chunk == 16 }}]
{%- else -%}
{{ stage.fetch }}({{ stage.name }}_row{{ i }}, ({{ chunk(stage, i, k) }}){{ " / %du" % stage.chunks_a_fetch if stage.chunks_a_fetch > 1 }})
{%- endif %}
{%- endmacro %}
