{# What turns a matmul kernel into one over experts. Its one batch axis is the experts, of which this launch
   holds p.size0 from p.first_expert on. Its rows are (token, choice) pairs, and p.pairs_a_row of them in
   turn share a row of x.

   gemv takes the pairs as they come, and `routes` is their experts' ids. For the other kernels, `routes` is
   what group_pairs.wgsl wrote: (expert, m0, m1) for each tile, and then the pairs in order of expert. #}

{% macro rows(grouped) %}
var<storage, read> routes: array<u32>;
var<private> nan_bits: u32;

fn pair_at(m: u32) -> u32 { return {{ "routes[3u * p.tiles_m + m]" if grouped else "m" }}; }

fn x_index(m: u32) -> u32 { return pair_at(m) / p.pairs_a_row; }
{% endmacro %}

{% macro place(kernel) %}
    let tile_index = group / p.tiles_n;
    let n0 = group % p.tiles_n * {{ kernel.tile_n }}u;
{% if kernel.grouped %}
    let expert = routes[3u * tile_index];
    let m0 = routes[3u * tile_index + 1u];
    let m1 = routes[3u * tile_index + 2u];
{% else %}
    let expert = routes[p.routes_base + tile_index];
    let m0 = tile_index;
    let m1 = m0 + 1u;
{% endif %}
    // An id out of range borrows the first expert, and its results become NaN.
    let known = expert < p.experts;
    nan_bits = select(0x7fc00000u, 0u, known);
    let slab = select(0u, expert, known) - p.first_expert;
    if slab >= p.size0 || m0 == m1 { return; }
{% endmacro %}
