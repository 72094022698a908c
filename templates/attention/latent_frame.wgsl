{# The frame of latent attention. All heads share one cached row a token: the whole row is the key, and its start, the
   latent, is also the value. A workgroup takes `rows` heads of one token, and walks that token's keys in tiles. With
   `split`, p.splits workgroups take turns at the tiles. Parameters: heads (of a cached row), rank, split, rows. #}
{% extends "lib/kernel.wgsl" %}
{% set layout, access, form = "paged", "read", kernel.form %}

{% block declarations %}
{% include "attention/batch.wgsl" %}
{% include "attention/cache.wgsl" %}
{% include "attention/output.wgsl" %}
const MASKED = -3e38;
const KEYS = {{ kernel.keys }}u;
const THREADS = {{ kernel.threads }}u;

var<storage, read> queries: array<vec4<f32>>;

// Keys past the token's own repeat it, so nothing is read that has not been written.
fn row_start(token: Chunk, key: u32) -> u32 { return slot_of(token.table, min(key, token.position)) * ROW; }

// Heads past the last one repeat it.
fn query_octet(token: Chunk, head: u32, octet: u32) -> Octet {
    let at = 2u * ((token.first * p.heads + min(head, p.heads - 1u)) * OCTETS + octet);
    return Octet(queries[at], queries[at + 1u]);
}

{% block helpers %}{% endblock %}
{% endblock %}

{% block main %}
    let head0 = group % p.row_tiles * {{ rows }}u;
    let part = group / p.row_tiles % p.splits;
    // The last tokens have the most to do, so they start first.
    let token = token_at(p.tokens - 1u - group / p.row_tiles / p.splits);
    if token.count == 0u { return; }
    let stride = p.splits * KEYS;
{% block walk %}{% endblock %}
{% endblock %}
