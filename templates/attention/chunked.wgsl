{# The frame of attention for many tokens of a sequence. A workgroup takes `rows` rows that share a KV head,
   ordered (token, query head), and walks in tiles of `keys` over the keys that any of them sees. With `split`,
   p.splits workgroups take turns at the tiles. Parameters: form, split, keys. #}
{% extends "lib/kernel.wgsl" %}
{% set heads, layout, access, rows = form.heads, form.layout, "read", kernel.rows %}

{% block declarations %}
{% include "attention/batch.wgsl" %}
{% include "attention/cache.wgsl" %}
{% include "attention/mask.wgsl" %}
{% include "attention/output.wgsl" %}
var<storage, read> queries: array<vec4<f32>>;

struct Tile { chunk: Chunk, kv_head: u32, row0: u32 }

{% if kernel.apart %}
// Each token is a chunk.
fn tile_at(tile: u32, kv_head: u32) -> Tile {
    let each = (p.ratio + {{ rows - 1 }}u) / {{ rows }}u;
    return Tile(token_at(tile / each), kv_head, tile % each * {{ rows }}u);
}
{% else %}
// A chunk's tiles are numbered from here on, which leaves room for its last one to be partly empty.
fn first_tile(chunk: u32) -> u32 { return chunk_at(chunk).first * p.ratio / {{ rows }}u + chunk; }

fn tile_at(tile: u32, kv_head: u32) -> Tile {
    var found = vec2(0u, p.chunks);
    while found.y - found.x > 1u {
        let middle = (found.x + found.y) / 2u;
        found = select(vec2(found.x, middle), vec2(middle, found.y), first_tile(middle) <= tile);
    }
    return Tile(chunk_at(found.x), kv_head, (tile - first_tile(found.x)) * {{ rows }}u);
}
{% endif %}

fn holds(tile: Tile, row: u32) -> bool { return tile.row0 + row < tile.chunk.count * p.ratio; }

// The token within the chunk, and the head. Rows past the end repeat the last one.
fn query_of(tile: Tile, row: u32) -> vec2<u32> {
    let index = min(tile.row0 + row, tile.chunk.count * p.ratio - 1u);
    return vec2(index / p.ratio, tile.kv_head * p.ratio + index % p.ratio);
}

fn query_start(tile: Tile, row: u32) -> u32 {
    let query = query_of(tile, row);
    return ((tile.chunk.first + query.x) * p.heads + query.y) * QUADS;
}

fn rule_of(tile: Tile, row: u32) -> Row {
    let query = query_of(tile, row);
    return row_of(tile.chunk.table, query.y, tile.chunk.position + query.x, tile.chunk.first + query.x);
}

fn span_of(tile: Tile) -> vec2<u32> {
    var span = vec2(rule_of(tile, 0u).first, rule_of(tile, {{ rows - 1 }}u).end);
{% if form.rule == "explicit" %}
    for (var row = 0u; row < {{ rows }}u; row++) {
        let rule = rule_of(tile, row);
        span = vec2(min(span.x, rule.first), max(span.y, rule.end));
    }
{% endif %}
    return span;
}

// Where a key's row is. Keys past the last one repeat it.
fn key_start(tile: Tile, key: u32, last: u32) -> u32 { return key_row(slot_of(tile.chunk.table, min(key, last)), tile.kv_head); }

fn store_row_quad(tile: Tile, row: u32, part: u32, quad: u32, sums: vec4<f32>, stats: vec2<f32>) {
    let query = query_of(tile, row);
    if holds(tile, row) && quad < QUADS { store_quad(tile.chunk.first + query.x, query.y, part, quad, sums, stats); }
}

{% block helpers %}{% endblock %}
{% endblock %}

{% block main %}
    let part = group / p.kv_heads % p.splits;
    // The last rows have the most to do, so they start first.
    let tile = tile_at(p.row_tiles - 1u - group / p.kv_heads / p.splits, group % p.kv_heads);
    if tile.row0 >= tile.chunk.count * p.ratio { return; }
    let span = span_of(tile);
    let last = max(span.y, span.x + 1u) - 1u;
    let stride = p.splits * {{ keys }}u;
    var key0 = span.x + part * {{ keys }}u;
{% block walk %}{% endblock %}
{% endblock %}
