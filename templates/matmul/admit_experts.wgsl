{# Decides which of a step's experts enter the cache, and turns each id into the place where its expert will
   lie: the id itself for host memory, or `experts` plus a slot. One workgroup does it all.

   An expert's score is the share of recent tokens that chose it, and a step counts as one token whatever
   its length, so a long prompt does not flush the cache. The best missing expert replaces the worst one
   that this step does not use, the second best the second worst, and so on while that is a gain.

   `state` has the parts that `ExpertCacheState` lists. Parameters: experts, slots. #}
{% extends "lib/kernel.wgsl" %}
{% set threads = kernel.threads %}
{% set at = kernel.state %}

{% block declarations %}
var<storage, read> ids: array<u32>;
var<storage, read_write> state: array<u32>;
var<storage, read_write> places: array<u32>;

const NONE = 0xffffffffu;
const IN_USE = 1e30;

var<workgroup> uses: array<atomic<u32>, {{ experts }}>;
var<workgroup> missing: array<f32, {{ experts }}>;  // the score of an expert that is used and absent, or -1
var<workgroup> worth: array<f32, {{ slots }}>;      // the score of each slot's expert, or -1 if it is empty
var<workgroup> arrivals: array<u32, {{ slots }}>;   // the missing experts, the best first
var<workgroup> totals: array<atomic<u32>, 3>;       // experts used, found in the cache, and admitted
{% endblock %}

{% block main %}
    for (var e = thread; e < {{ experts }}u; e += {{ threads }}u) { atomicStore(&uses[e], 0u); }
    for (var slot = thread; slot < {{ slots }}u; slot += {{ threads }}u) {
        worth[slot] = -1.0;
        arrivals[slot] = NONE;
    }
    if thread < 3u { atomicStore(&totals[thread], 0u); }
    workgroupBarrier();
    for (var pair = thread; pair < p.pairs; pair += {{ threads }}u) {
        let e = ids[p.ids_base + pair];
        if e < {{ experts }}u { atomicAdd(&uses[e], 1u); }
    }
    workgroupBarrier();

    for (var e = thread; e < {{ experts }}u; e += {{ threads }}u) {
        let count = atomicLoad(&uses[e]);
        let score = bitcast<f32>(state[{{ at.scores }}u + e]) * {{ kernel.decay }} + f32(count) / f32(p.tokens);
        let held = state[{{ at.slot_of }}u + e];
        state[{{ at.scores }}u + e] = bitcast<u32>(score);
        missing[e] = select(-1.0, score, count > 0u && held == 0u);
        if held > 0u { worth[held - 1u] = select(score, IN_USE, count > 0u); }
        if count > 0u {
            atomicAdd(&totals[0], 1u);
            atomicAdd(&totals[1], min(held, 1u));
        }
    }
    storageBarrier();
    workgroupBarrier();

    for (var e = thread; e < {{ experts }}u; e += {{ threads }}u) {
        let own = missing[e];
        if own < 0.0 { continue; }
        var rank = 0u;
        for (var other = 0u; other < {{ experts }}u; other++) {
            rank += u32(missing[other] > own || (missing[other] == own && other < e));
        }
        if rank < {{ slots }}u { arrivals[rank] = e; }
    }
    workgroupBarrier();

    for (var slot = thread; slot < {{ slots }}u && arrivals[0] != NONE; slot += {{ threads }}u) {
        let own = worth[slot];
        var rank = 0u;
        for (var other = 0u; other < {{ slots }}u; other++) {
            rank += u32(worth[other] < own || (worth[other] == own && other < slot));
        }
        let e = arrivals[rank];
        if e == NONE { continue; }
        if missing[e] <= own { continue; }
        let before = state[{{ at.expert_of }}u + slot];
        if before > 0u { state[{{ at.slot_of }}u + before - 1u] = 0u; }
        state[{{ at.expert_of }}u + slot] = e + 1u;
        state[{{ at.slot_of }}u + e] = slot + 1u;
        state[{{ at.admitted }}u + rank] = slot;  // the ranks that gain are the first ones, so no gap is left
        atomicAdd(&totals[2], 1u);
    }
    storageBarrier();
    workgroupBarrier();

    if thread < 2u { state[thread] += atomicLoad(&totals[thread]); }
    if thread == 2u { state[2] = atomicLoad(&totals[2]); }
    for (var pair = thread; pair < p.pairs; pair += {{ threads }}u) {
        let e = ids[p.ids_base + pair];
        let held = state[{{ at.slot_of }}u + min(e, {{ experts - 1 }}u)];
        places[pair] = select(NONE, select(e, {{ experts - 1 }}u + held, held > 0u), e < {{ experts }}u);
    }
{% endblock %}
