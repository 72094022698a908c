{# Writes new tokens' keys and values to the cache, and their queries to `queries`, padded like a key.
   A workgroup takes `rows` query heads of one token and KV head. Parameters: heads, preparation, rows. #}
{% extends "lib/kernel.wgsl" %}
{% set layout, access = "paged", "read_write" %}

{% block declarations %}
{% include "attention/batch.wgsl" %}
{% include "attention/cache.wgsl" %}
{% include "attention/new_token.wgsl" %}
var<storage, read_write> queries: array<vec4<f32>>;
{% endblock %}

{% block main %}
    let row0 = group % p.row_tiles * {{ rows }}u;
    let kv_head = group / p.row_tiles % p.kv_heads;
    let token = token_at(group / p.row_tiles / p.kv_heads);
    if token.count == 0u { return; }
    let row = key_row(slot_of(token.table, token.position), kv_head);
    ready_token(thread, token, kv_head, row0);
{% if preparation.given != "q" %}
    if row0 == 0u { store_token(thread, row); }
{% endif %}
    let start = (token.first * p.heads + kv_head * p.ratio + row0) * 2u * OCTETS;
    for (var i = thread; i < min({{ rows }}u, p.ratio - row0) * 2u * OCTETS; i += {{ kernel.threads }}u) {
        queries[start + i] = head_quad(i / (2u * OCTETS), i % (2u * OCTETS));
    }
{% endblock %}
