{# The tile loop of the bodies that stage their operands in workgroup memory.

   Each operand's tile is cut into pieces along K, dealt out to the threads (see Stage in kernels/staged.py).
   The pieces of the next tile are fetched before this one is multiplied. A compiler may move those loads to
   their use, which saves registers; kernel.pins_loads forbids it with a branch. With two `buffers`, tiles
   alternate between them and a step needs one barrier.

   A body defines the blocks below, and NAME_stash(raw, row, at, piece, buffer) for each operand, where `at` is
   the row and the piece within the tile, and `piece` counts from the start of K. #}
{% extends "matmul/product.wgsl" %}

{% block body %}
{% macro if_dealt(stage, i) %}
{% set busy = stage.rows * stage.pieces - i * kernel.threads %}
{{ "if thread < %du " % busy if busy < kernel.threads }}
{%- endmacro %}
{% macro fetch_next(stage, i) %}
{{ stage.name }}_raw{{ i }} = {{ stage.fetch }}({{ stage.name }}_row{{ i }}, (k / {{ stage.piece }}u + {{ stage.name }}_at{{ i }}.y + {{ stage.pieces }}u) / {{ stage.pieces_a_fetch }}u);
{%- endmacro %}
{% for stage in kernel.stages %}{% set name = stage.name %}{% for i in range(stage.turns) %}
    {% set piece = "(thread + %du)" % (i * kernel.threads) %}
    {% if stage.along_k %}
    let {{ name }}_at{{ i }} = vec2({{ piece }} / {{ stage.pieces }}u, {{ piece }} % {{ stage.pieces }}u);
    {% else %}
    let {{ name }}_at{{ i }} = vec2({{ piece }} % {{ stage.rows }}u, {{ piece }} / {{ stage.rows }}u);
    {% endif %}
    let {{ name }}_index{{ i }} = {{ "min(m0 + x_at%d.x, p.m - 1u)" % i if name == "x" else "min(n0 + %s_at%d.x, p.n - 1u)" % (name, i) }};
    let {{ name }}_row{{ i }} = {{ name }}_row({{ name }}_start(batch), {{ name }}_index{{ i }});
    var {{ name }}_raw{{ i }} = {{ stage.fetch }}({{ name }}_row{{ i }}, (k0 / {{ stage.piece }}u + {{ name }}_at{{ i }}.y) / {{ stage.pieces_a_fetch }}u);
{% endfor %}{% endfor %}
{% block accumulators %}{% endblock %}

    var buffer = 0u;
    for (var k = k0; k < k1; k += {{ tile_k }}u) {
{% for stage in kernel.stages %}{% set name = stage.name %}{% for i in range(stage.turns) %}
        {{ if_dealt(stage, i) }}{
            {{ name }}_stash({{ name }}_raw{{ i }}, {{ name }}_row{{ i }}, {{ name }}_at{{ i }}, k / {{ stage.piece }}u + {{ name }}_at{{ i }}.y, buffer{% block stash_arguments scoped %}{% endblock %});
    {% if not kernel.pins_loads %}
            {{ fetch_next(stage, i) }}
    {% endif %}
        }
{% endfor %}{% endfor %}
        workgroupBarrier();
{% if kernel.pins_loads %}
        if k + {{ tile_k }}u < k1 {
    {% for stage in kernel.stages %}{% for i in range(stage.turns) %}
            {{ if_dealt(stage, i) }}{ {{ fetch_next(stage, i) }} }
    {% endfor %}{% endfor %}
        }
{% endif %}
{% block multiply %}{% endblock %}
{% if buffers == 2 %}
        buffer ^= 1u;
{% else %}
        workgroupBarrier();
{% endif %}
    }

    let starts = output_starts(slab);
{% block store %}{% endblock %}
{% endblock %}
