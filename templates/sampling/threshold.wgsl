{# The search for the lowest rank that top-k and then top-p keep, a byte at a time from the top. Rounds 0 to 3
   count tokens, and rounds 4 to 7 weigh them. Each leaves a histogram of the next byte for every part, and
   whatever comes after it reads those, as round p.before's. #}
var<storage, read> logits: array<f32>;
var<storage, read> scans: array<vec4<u32>>;
var<storage, read> histograms: array<f32>;
var<storage, read> searches: array<vec4<u32>>;
var<workgroup> bins: array<f32, 256>;
var<workgroup> sixteenths: array<f32, 16>;

// Tokens below `floor` are out. `wanted` is what has yet to be found among the ranks that start with `prefix`.
struct Search { floor: u32, prefix: u32, wanted: f32 }

fn largest_rank(thread: u32, row: u32) -> u32 { return all_better(thread, scans[row * p.parts + min(thread, p.parts - 1u)].xy).x; }

fn search_so_far(thread: u32, row: u32) -> Search {
    if p.before == NONE { return Search(0u, 0u, 0.0); }
    let stored = searches[row];
    var search = Search(stored.x, stored.y, bitcast<f32>(stored.z));
{# A thread takes a bin, or several if there are fewer than 256 threads. #}
{% set bins = range(0, 256, kernel.threads) %}
{% for b in bins %}
    let bin{{ b }} = thread + {{ b }}u;
    var own{{ b }} = 0.0;
    for (var first = 0u; first < p.parts; first += {{ 4 * kernel.unroll }}u) {
    {% for u in range(4 * kernel.unroll) %}
        own{{ b }} += select(0.0, histograms[(row * p.parts + min(first + {{ u }}u, p.parts - 1u)) * 256u + bin{{ b }}], first + {{ u }}u < p.parts);
    {% endfor %}
    }
    bins[bin{{ b }}] = own{{ b }};
{% endfor %}
    workgroupBarrier();
{% for b in bins %}
    var above{{ b }} = 0.0;
    for (var i = 1u; i < 16u; i++) { above{{ b }} += select(0.0, bins[bin{{ b }} / 16u * 16u + i], i > thread % 16u); }
    if thread % 16u == 0u { sixteenths[bin{{ b }} / 16u] = above{{ b }} + own{{ b }}; }
{% endfor %}
    workgroupBarrier();
    var total = 0.0;
    for (var i = 0u; i < 16u; i++) {
{% for b in bins %}
        above{{ b }} += select(0.0, sixteenths[i], i > bin{{ b }} / 16u);
{% endfor %}
        total += sixteenths[i];
    }

    let filters = filters_of(row);
    let weighs = p.before >= 4u;
    if p.before % 4u == 0u { search.wanted = select(f32(filters.top_k), filters.top_p * total, weighs); }
    // The highest bin that reaches what is wanted, or else the lowest that holds anything.
    var best = vec2(0u, NONE);
{% for b in bins %}
    let order{{ b }} = select(0u, select(256u - bin{{ b }}, 512u + bin{{ b }}, above{{ b }} + own{{ b }} >= search.wanted), own{{ b }} > 0.0);
    best = better(best, vec2(order{{ b }}, bitcast<u32>(search.wanted - above{{ b }})));
{% endfor %}
    let chosen = all_better(thread, best);
    let bin = select(256u - chosen.x, chosen.x - 512u, chosen.x >= 512u) & 255u;
    let prefix = search.prefix | (bin << (24u - 8u * (p.before % 4u)));
    if p.before % 4u < 3u { return Search(search.floor, prefix, bitcast<f32>(chosen.y)); }
    let applies = select(filters.top_k != 0u, filters.top_p < 1.0, weighs);
    return Search(select(search.floor, prefix, applies), 0u, 0.0);
}
