{# The product on matrix units: f16 operands, f32 sums.

   Each row of x and of the weights is multiplied by its own power of two, which puts its largest value near
   the top of f16's range; the epilogue undoes both. Tiles are laid out (row, eight halves along K), with one
   vector of padding a row. The subgroups form a grid of groups_m by groups_n by groups_k: with groups_k above
   1, they split each tile along K, which is what keeps them busy when there are few input rows.

   Parameters: tile_m, tile_n, tile_k, groups_m, groups_n, groups_k, buffers, units (the fragment's shape). #}
{% extends "matmul/staged.wgsl" %}
{% set weights = form.named_weights %}
{% set pitch = tile_k // 8 + 1 %}
{% set down, across = tile_m // groups_m // units.m, tile_n // groups_n // units.n %}
{% set cells = units.m * units.n %}

{% block helpers %}
{% include "matmul/f16.wgsl" %}

alias Left = subgroup_matrix_left<f16, {{ units.k }}, {{ units.m }}>;
alias Right = subgroup_matrix_right<f16, {{ units.n }}, {{ units.k }}>;
alias Sums = subgroup_matrix_result<f32, {{ units.n }}, {{ units.m }}>;

var<workgroup> fragments: array<f32, {{ kernel.subgroups * cells }}>;
{% for stage in kernel.stages %}
{% set name = stage.name %}

var<storage, read> {{ name }}_shifts: array<i32>;
var<workgroup> {{ name }}_tile: array<vec4<u32>, {{ buffers * stage.rows * pitch }}>;

{% if stage.operand.kind == "blocks" %}
fn {{ name }}_stash(raw: {{ name }}_Raw, row: vec2<u32>, at: vec2<u32>, piece: u32, buffer: u32, factor: f32) {
    var run = {{ name }}_unpack(raw, row, piece);
    {% if not stage.operand.format.wide %}
    run.scale *= factor;
    run.offset *= factor;
    {% endif %}
    {% set last = " * factor" if stage.operand.format.wide else "" %}
    {% for j in range(4) %}
    {{ name }}_tile[(buffer * {{ stage.rows }}u + at.x) * {{ pitch }}u + 4u * at.y + {{ j }}u] = to_halves(
        {{ name }}_floats(run, {{ (j >= 2) | lower }}, {{ 2 * j % 4 }}u){{ last }}, {{ name }}_floats(run, {{ (j >= 2) | lower }}, {{ 2 * j % 4 + 1 }}u){{ last }});
    {% endfor %}
}
{% elif name == "x" %}
fn x_stash(raw: x_Raw, row: u32, at: vec2<u32>, piece: u32, buffer: u32) {
    x_tile[(buffer * {{ stage.rows }}u + at.x) * {{ pitch }}u + at.y] = raw;
}
{% else %}
fn {{ name }}_fetch_octet(row: u32, octet: u32) -> array<{{ name }}_Raw, 2> {
    return array({{ name }}_fetch(row, 2u * octet), {{ name }}_fetch(row, 2u * octet + 1u));
}

fn {{ name }}_stash(raw: array<{{ name }}_Raw, 2>, row: u32, at: vec2<u32>, piece: u32, buffer: u32, factor: f32) {
    {{ name }}_tile[(buffer * {{ stage.rows }}u + at.x) * {{ pitch }}u + at.y] =
        to_halves({{ name }}_floats(raw[0]) * factor, {{ name }}_floats(raw[1]) * factor);
}
{% endif %}
{% endfor %}
{% endblock %}

{% block builtins %}
    @builtin(subgroup_id) subgroup_id: u32,
{% endblock %}

{% block accumulators %}
{% for stage in kernel.stages[1:] %}{% for i in range(stage.turns) %}
    let {{ stage.name }}_factor{{ i }} = power_of_two({{ stage.name }}_shifts[batch * p.n + {{ stage.name }}_index{{ i }}]);
{% endfor %}{% endfor %}
    // A driver that picks subgroups smaller than its largest gives more of them; the extra ones repeat work.
    let subgroup = subgroup_id % {{ kernel.subgroups }}u;
    let first_n = subgroup % {{ groups_n }}u * {{ across * units.n }}u;
    let first_m = subgroup / {{ groups_n }}u % {{ groups_m }}u * {{ down * units.m }}u;
    let first_k = subgroup / {{ groups_n * groups_m }}u * {{ tile_k // groups_k // 8 }}u;
{% for w in weights %}{% for i in range(down) %}
   {% for j in range(across) %} var {{ w }}_sum{{ i }}_{{ j }} = Sums();{% endfor %}

{% endfor %}{% endfor %}
{% endblock %}

{% block stash_arguments %}{% if name != "x" %}, {{ name }}_factor{{ i }}{% endif %}{% endblock %}

{% block multiply %}
{% for k in range(0, tile_k // groups_k // 8, units.k // 8) %}
        {
    {% for w in weights %}{% for j in range(across) %}
            let {{ w }}{{ j }} = subgroupMatrixLoad<Right, col_major>(
                &{{ w }}_tile, (buffer * {{ tile_n }}u + first_n + {{ j * units.n }}u) * {{ pitch }}u + first_k + {{ k }}u, {{ pitch }}u);
    {% endfor %}{% endfor %}
    {% for i in range(down) %}
            let x{{ i }} = subgroupMatrixLoad<Left, row_major>(
                &x_tile, (buffer * {{ tile_m }}u + first_m + {{ i * units.m }}u) * {{ pitch }}u + first_k + {{ k }}u, {{ pitch }}u);
        {% for w in weights %}{% for j in range(across) %}
            {{ w }}_sum{{ i }}_{{ j }} = subgroupMatrixMultiplyAccumulate(x{{ i }}, {{ w }}{{ j }}, {{ w }}_sum{{ i }}_{{ j }});
        {% endfor %}{% endfor %}
    {% endfor %}
        }
{% endfor %}
{% endblock %}

{% block store %}
{% set outputs = groups_m * groups_n * cells %}
{% set turns = range(0, outputs, kernel.threads) %}
    // Which thread holds which sum is the driver's secret, so fragments pass through workgroup memory.
{% for i in range(down) %}{% for j in range(across) %}
    {
    {% for w in weights %}
        workgroupBarrier();
        subgroupMatrixStore<row_major>(&fragments, subgroup * {{ cells }}u, {{ w }}_sum{{ i }}_{{ j }}, {{ units.n }}u);
        workgroupBarrier();
        {% for first in turns %}
        let {{ w }}{{ first }} = {% for part in range(groups_k) %}{{ " + " if part }}fragments[(thread + {{ first }}u) % {{ outputs }}u + {{ part * outputs }}u]{% endfor %};
        {% endfor %}
    {% endfor %}
    {% for first in turns %}
        {
            let cell = thread + {{ first }}u;
            let m = m0 + cell / {{ groups_n * cells }}u * {{ down * units.m }}u + {{ i * units.m }}u + cell % {{ cells }}u / {{ units.n }}u;
            let n = n0 + cell / {{ cells }}u % {{ groups_n }}u * {{ across * units.n }}u + {{ j * units.n }}u + cell % {{ units.n }}u;
            if cell < {{ outputs }}u && m < p.m && n < p.n {
                finish(starts, m, n{% for w in weights %}, unshifted({{ w }}{{ first }}, x_shifts[batch * p.m + m] + {{ w }}_shifts[batch * p.n + n]){% endfor %});
            }
        }
    {% endfor %}
    }
{% endfor %}{% endfor %}
{% endblock %}
