{# The first place of the largest value in each piece of a row; as in NumPy, a NaN is the largest.
   A workgroup takes a piece, `each` values a thread. Long rows take several rounds, which hand on (rank, place).
   Parameters: first (it reads floats), last (it writes places). #}
{% extends "lib/kernel.wgsl" %}

{% block declarations %}
var<storage, read> x: array<{{ "u32" if first else "vec2<u32>" }}>;
var<storage, read_write> out: array<{{ "u32" if last else "vec2<u32>" }}>;
var<workgroup> best_rank: atomic<u32>;
var<workgroup> best_place: atomic<u32>;

{% include "nn/float_rank.wgsl" %}
{% endblock %}

{% block main %}
    if thread == 0u {
        atomicStore(&best_rank, 0u);
        atomicStore(&best_place, 0xffffffffu);
    }
    let row = p.x_base + group / p.pieces * p.k;
    var best = vec2(0u);
{% for j in range(kernel.each) %}
    {
        let i = min((group % p.pieces * {{ kernel.each }}u + {{ j }}u) * {{ kernel.threads }}u + thread, p.k - 1u);
        let found = {{ "vec2(rank(x[row + i]), i)" if first else "x[row + i]" }};
        best = select(best, found, found.x > best.x);
    }
{% endfor %}
    workgroupBarrier();
    atomicMax(&best_rank, best.x);
    workgroupBarrier();
    let top = atomicLoad(&best_rank);
    if best.x == top { atomicMin(&best_place, best.y); }
    workgroupBarrier();
    let place = atomicLoad(&best_place);
    if thread == 0u { out[p.out_base + group] = {{ "place" if last else "vec2(top, place)" }}; }
{% endblock %}
