{# The gemv of few_row.wgsl over all of a token's experts, whose results it adds up, each times its share in `weights`.
   The slices of a workgroup are dealt out to the token's choices, so the sum over slices is also the mixing.

   With a cache, the ids from p.experts to p.places name its slots. Parameters: those of few_row.wgsl, and choices. #}
{% extends "matmul/few_row.wgsl" %}

{% block rows %}
var<storage, read> ids: array<u32>;
var<storage, read> weights: array<f32>;
var<private> pair: u32;

fn x_index(m: u32) -> u32 { return pair; }
{% endblock %}

{% block place %}
    let m0 = group / p.tiles_n;
    let m1 = m0 + 1u;
    let n0 = group % p.tiles_n * {{ kernel.tile_n }}u;
    let slab = 0u;
    let k0 = 0u;
    let k1 = p.k;
    let choice = thread / {{ lanes * kernel.k_slices }}u;
    pair = m0 * {{ choices }}u + min(choice, {{ choices - 1 }}u);
    // An id out of range borrows the first expert, and its share becomes NaN.
    let id = ids[p.ids_base + pair];
    let share = bitcast<f32>(bitcast<u32>(weights[p.weights_base + pair]) | select(0x7fc00000u, 0u, id < p.places));
    var batch = select(0u, id, id < p.places);
{% if form.weights[0].cached %}
    w_in_cache = batch >= p.experts;
    batch -= select(0u, p.experts, w_in_cache);
{% endif %}
{% endblock %}

{% block more_terms %}
{% for c in range(columns) %}
    w_sum{{ c }}_0 = select(0.0, w_sum{{ c }}_0 * share, choice < {{ choices }}u);
{% endfor %}
{% endblock %}
