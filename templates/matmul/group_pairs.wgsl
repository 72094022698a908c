{# Sorts (token, choice) pairs by expert, and cuts each expert's pairs into tiles of p.tile_m. It writes
   (expert, m0, m1) for each of p.tiles_m tiles, of which the spare ones are empty, and then the sorted pairs.
   Ids out of range count as one more expert, or with `skips` are left out.

   The order within an expert varies from run to run, but no result depends on it. One workgroup does it all.
   Parameters: capacity (the experts that shared memory has room for, a multiple of the threads), skips. #}
{% extends "lib/kernel.wgsl" %}
{% set threads = kernel.threads %}
{% set each = capacity // threads %}

{% block declarations %}
var<storage, read> ids: array<u32>;
var<storage, read_write> routes: array<u32>;

// Each expert's count of pairs, and later the place of its next one.
var<workgroup> counters: array<atomic<u32>, {{ capacity }}>;
var<workgroup> totals: array<vec2<u32>, {{ threads }}>;

fn expert_of(pair: u32) -> u32 { return min(ids[p.ids_base + pair], p.experts); }

// The pairs and the tiles of an expert.
fn needs(expert: u32) -> vec2<u32> {
    let count = {{ "select(0u, atomicLoad(&counters[expert]), expert < p.experts)" if skips else "atomicLoad(&counters[expert])" }};
    return vec2(count, (count + p.tile_m - 1u) / p.tile_m);
}

fn write_tile(tile: u32, expert: u32, m0: u32, m1: u32) {
    routes[3u * tile] = expert;
    routes[3u * tile + 1u] = m0;
    routes[3u * tile + 2u] = m1;
}
{% endblock %}

{% block main %}
    let first = thread * {{ each }}u;
    for (var i = 0u; i < {{ each }}u; i++) { atomicStore(&counters[first + i], 0u); }
    workgroupBarrier();
    for (var pair = thread; pair < p.pairs; pair += {{ threads }}u) { atomicAdd(&counters[expert_of(pair)], 1u); }
    workgroupBarrier();

    // A prefix sum over the threads' experts.
    var own = vec2(0u);
    for (var i = 0u; i < {{ each }}u; i++) { own += needs(first + i); }
    var total = own;
    for (var distance = 1u; distance < {{ threads }}u; distance *= 2u) {
        totals[thread] = total;
        workgroupBarrier();
        if thread >= distance { total += totals[thread - distance]; }
        workgroupBarrier();
    }
    totals[thread] = total;

    var next = total - own;
    for (var i = 0u; i < {{ each }}u; i++) {
        let need = needs(first + i);
        atomicStore(&counters[first + i], next.x);
        for (var tile = 0u; tile < need.y; tile++) {
            write_tile(next.y + tile, first + i, next.x + tile * p.tile_m, next.x + min((tile + 1u) * p.tile_m, need.x));
        }
        next += need;
    }
    workgroupBarrier();
    for (var tile = totals[{{ threads - 1 }}].y + thread; tile < p.tiles_m; tile += {{ threads }}u) { write_tile(tile, 0u, 0u, 0u); }
    for (var pair = thread; pair < p.pairs; pair += {{ threads }}u) {
        routes[3u * p.tiles_m + atomicAdd(&counters[expert_of(pair)], 1u)] = pair;
    }
{% endblock %}
