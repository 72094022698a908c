{# A vector of p.pairs pairs of f16 for each token, in pages as keys are. With `store`, `rows` are written to the
   places of a Batch's tokens. Without, each token's row gets the vector of the token before it, or zeros.
   A thread takes a pair. #}
{% extends "lib/kernel.wgsl" %}
{% set layout = "paged" %}

{% block declarations %}
{% include "attention/batch.wgsl" %}
var<storage, {{ "read" if store else "read_write" }}> rows: array<vec2<f32>>;
var<storage, {{ "read_write" if store else "read" }}> pages: array<u32>;
{% endblock %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    let token = token_at(i / p.pairs);
{% if store %}
    if token.count != 0u {
        pages[slot_of(token.table, token.position) * p.pairs + i % p.pairs] = pack2x16float(clamp(rows[i], vec2(-65504.0), vec2(65504.0)));
    }
{% else %}
    var bits = 0u;
    if token.count != 0u && token.position > 0u { bits = pages[slot_of(token.table, token.position - 1u) * p.pairs + i % p.pairs]; }
    rows[i] = unpack2x16float(bits);
{% endif %}
{% endblock %}
