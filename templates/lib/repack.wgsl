{# GGML's blocks to tiles of 8 rows, a word for each thread. formats/repack.py describes the table. #}
{% extends "lib/kernel.wgsl" %}

{% block declarations %}
var<storage, read> input: array<u32>;
var<storage, read_write> tiles: array<u32>;

fn table(line: u32, word: u32) -> u32 { return input[line * p.words + word]; }
{% endblock %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    let word = i % p.words;
    let block = i / p.words % p.blocks;
    let tile = i / p.words / p.blocks;
    let plane_start = table(0u, word);
    let plane_words = table(1u, word);
    let field_bits = table(2u, word);

    var value = 0u;
    for (var at = 0u; at < 32u; at += field_bits) {
        let place = table(3u + at, word);
        let row = tile * 8u + (place >> 16u);
        if row < p.rows {
            let bit = (row * p.blocks + block) * p.block_bytes * 8u + (place & 0xffffu);
            let field = (input[p.table_words + bit / 32u] >> (bit % 32u)) & ((1u << field_bits) - 1u);
            value |= field << at;
        }
    }
    let in_tile = plane_start * p.blocks + block * plane_words + word - plane_start;
    tiles[p.first_word + tile * p.tile_words + in_tile] = value;
{% endblock %}
