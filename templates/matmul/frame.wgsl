{# The frame of the matmul kernels: out[m, n] = epilogue(sum over k of x[m, k] * w[n, k]), for each batch.
   A gated matmul has a second weight, `up`. A workgroup computes the outputs from (m0, n0) to the end of its
   tile, or to (m1, p.n), over k0 to k1, which is all of K unless K is split. Workgroups that share weights
   are neighbours in the grid.

   With a `tail`, the weight's rows from p.tail_row on have another format. The blocks `weight_helpers` and
   `compute` are then rendered for each format, with its own `kernel` and `form`, and a workgroup runs one of them.

   Parameters: form (operands, epilogue, batch axes), split. #}
{% extends "lib/kernel.wgsl" %}
{% import "matmul/batch.wgsl" as batch %}
{% import "matmul/epilogue.wgsl" as epilogue %}
{% import "matmul/experts.wgsl" as experts %}
{% import "matmul/int8.wgsl" as bytes %}
{% import "matmul/operands.wgsl" as operands %}

{% block declarations %}
{% if kernel.arithmetic == "int8" %}
{{ bytes.rounding() }}
{% endif %}
{{ operands.loaders(kernel.bound_operands, kernel.threads, kernel.arithmetic == "int8" and kernel.tile_m <= 4) }}
{% if kernel.x.prepared %}
fn x_start(batch: u32) -> u32 { return {{ "0u" if form.experts else "batch * p.m" }}; }

{% endif %}
{{ batch.starts(kernel.bound_operands | reject("eq", "x" if kernel.x.prepared else ""), form.batch_axes) }}
{% block rows %}
{% if form.experts %}
{{ experts.rows(kernel.grouped) }}
{% else %}
fn x_index(m: u32) -> u32 { return m; }
{% endif %}
{% endblock %}

{% block helpers %}{% endblock %}
{% for kernel in kernel.branches %}
{% set form = kernel.form %}
{% block weight_helpers scoped %}{% endblock %}
{% endfor %}

{{ epilogue.output(form.epilogue, form.batch_axes, split, form.experts, quads | default(false)) }}
{% endblock %}

{% block main %}
{% block place %}
{% if form.experts %}
{{ experts.place(kernel) }}
{% else %}
    var rest = group;
    {% if kernel.variant == "gemv" %}
    let m0 = 0u;
    {% else %}
    let m0 = rest % p.tiles_m * {{ kernel.tile_m }}u;
    rest /= p.tiles_m;
    {% endif %}
    let m1 = p.m;
    {% if split or form.batch_axes %}
    let n0 = rest % p.tiles_n * {{ kernel.tile_n }}u;
    let slab = rest / p.tiles_n;
    {% else %}
    let n0 = rest * {{ kernel.tile_n }}u;
    let slab = 0u;
    {% endif %}
{% endif %}
{% if split %}
    let batch = slab / p.splits;
    let k0 = slab % p.splits * p.split_k;
    let k1 = min(k0 + p.split_k, p.k);
{% else %}
    let batch = slab;
    let k0 = 0u;
    let k1 = p.k;
{% endif %}
{% endblock %}
{{ operands.stage(kernel.bound_operands) }}
{% for kernel in kernel.branches %}
{% set form = kernel.form %}
    {{ "else " if not loop.first }}{{ "if n0 < p.tail_row " if not loop.last }}{
{% block compute scoped %}{% endblock %}
    }
{% endfor %}
{% endblock %}
