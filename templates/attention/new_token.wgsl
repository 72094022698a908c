{# Readies one token in shared memory: `rows` query heads that share a KV head, then its key, then its value.
   Queries and the key are normalized and rotated, and queries are scaled. `cached_octet` gives the key and the
   value as the cache will, so that a token's result does not depend on which kernel wrote them.
   Needs: heads, rows, preparation, and cache.wgsl. #}
{% set pairing, rotary, offsets = preparation.pairing, preparation.rotary, preparation.offsets %}
const PITCH = {{ heads.pitch }}u;
const KEY = {{ rows }}u;
const VALUE = {{ rows + 1 }}u;

var<storage, read> qkv: array<f32>;
{% if preparation.norm %}
var<storage, read> norm: array<f32>;
var<workgroup> squares: array<f32, {{ (rows + 2) * heads.pitch // 2 }}>;
{% endif %}
{% if pairing %}
{% include "attention/turn.wgsl" %}
{% else %}
fn places(pair: u32) -> vec2<u32> { return vec2(2u * pair, 2u * pair + 1u); }
{% endif %}
var<workgroup> head_tile: array<f32, {{ (rows + 2) * heads.pitch }}>;

fn head_quad(row: u32, quad: u32) -> vec4<f32> {
    let at = row * PITCH + 4u * quad;
    return vec4(head_tile[at], head_tile[at + 1u], head_tile[at + 2u], head_tile[at + 3u]);
}

fn head_octet(row: u32, octet: u32) -> Octet { return Octet(head_quad(row, 2u * octet), head_quad(row, 2u * octet + 1u)); }

fn ready_token(thread: u32, token: Chunk, kv_head: u32, row0: u32) {
{% for first in range(0, (rows + 2) * heads.pitch // 2, kernel.threads) %}
    ready_pair(thread + {{ first }}u, token, kv_head, row0);
{% endfor %}
    workgroupBarrier();
{% if preparation.norm %}
    // The rotation is linear, so the norm's divisor can come after it. Threads take 8 elements of a head each.
    for (var i = thread; i < {{ rows + 1 + preparation.value_norm }}u * PITCH / 8u; i += {{ kernel.threads }}u) {
        var sums = vec4(0.0);
        for (var j = 0u; j < PITCH / 2u; j += 4u) {
            let at = i / (PITCH / 8u) * (PITCH / 2u) + j;
            sums += vec4(squares[at], squares[at + 1u], squares[at + 2u], squares[at + 3u]);
        }
        let factor = inverseSqrt(dot(sums, vec4(1.0)) / {{ heads.size }}.0 + bitcast<f32>(p.eps));
        for (var j = 0u; j < 8u; j++) { head_tile[8u * i + j] *= factor; }
    }
    workgroupBarrier();
{% endif %}
}

fn ready_pair(i: u32, token: Chunk, kv_head: u32, row0: u32) {
    let row = min(i / (PITCH / 2u), VALUE);
    let pair = i % (PITCH / 2u);
    let query_head = kv_head * p.ratio + min(row0 + row, p.ratio - 1u);
{% if preparation.given == "qkv" %}
    let head = select(p.heads + (row - KEY) * p.kv_heads + kv_head, query_head, row < KEY);
{% elif preparation.given == "qk" %}
    let head = select(p.heads + kv_head, query_head, row < KEY);
{% else %}
    let head = query_head;
{% endif %}
    let start = p.qkv_base + token.first * p.qkv_stride + head * {{ heads.size }}u;
    let at = places(pair);
    let element = min(at, vec2({{ heads.size - 1 }}u));
    let given = select(vec2(0.0), vec2(qkv[start + element.x], qkv[start + element.y]), at == element);
    var values = given * select(1.0, bitcast<f32>(p.scale), row < KEY);
{% if preparation.growing %}
    values *= select(1.0, 1.0 + bitcast<f32>(p.growth) * log(f32(1u + token.position / p.period)), row < KEY);
{% endif %}
{% if preparation.norm %}
    let weights = p.norm_base + select({{ heads.size * (preparation.given != "q") }}u, 0u, row < KEY) + element;
    values *= vec2(norm[weights.x], norm[weights.y]);
{% endif %}
{% if preparation.sections %}
    // The pairs take turns at time, row and column, and those that are left over follow time.
    let place = batch[p.places + token.first];
    let by_row = pair % 3u == 1u && pair < {{ 3 * preparation.sections[1] }}u;
    let by_column = pair % 3u == 2u && pair < {{ 3 * preparation.sections[2] }}u;
    values = turned(values, pair, select(select(place.x, place.z, by_column), place.y, by_row));
{% elif offsets %}
    let offset = batch[(token.table - 1u) / 4u][(token.table - 1u) % 4u];
    values = turned(values, pair, token.position + select(offset, 0u, token.count == 0u));
{% elif pairing %}
    values = turned(values, pair, token.position);
{% endif %}
    values = select(values, given, row == VALUE);
    if i < (VALUE + 1u) * PITCH / 2u {
        head_tile[row * PITCH + at.x] = values.x;
        head_tile[row * PITCH + at.y] = values.y;
{% if preparation.norm %}
        squares[i] = dot(given, given);
{% endif %}
    }
}

{% if heads.dtype == "q8_0" %}
{% include "attention/to_bytes.wgsl" %}
var<workgroup> block_scales: array<u32, {{ 2 * heads.blocks }}>;

fn block_max_abs(row: u32, block: u32) -> u32 {
    var bits = 0u;
    for (var i = 0u; i < 4u; i++) { bits = max(bits, max_abs_bits(head_octet(row, 4u * block + i))); }
    return bits;
}

fn cached_octet(row: u32, octet: u32) -> Octet {
    let values = head_octet(row, octet);
    let largest = block_max_abs(row, octet / 4u);
    let bits = select(pack2x16float(vec2(bitcast<f32>(largest) / 127.0, 0.0)), 0x7e00u, largest > LARGEST_CACHED);
    let scale = unpack2x16float(bits).x;
    return floats(vec3(to_bytes(values.lo, scale), to_bytes(values.hi, scale), bits));
}

// Every thread of the workgroup calls it.
fn store_token(thread: u32, row: u32) {
    const BLOCKS = {{ heads.blocks }}u;
    if thread < BLOCKS {
        let largest = vec2(block_max_abs(KEY, thread), block_max_abs(VALUE, thread));
        let bad = max(largest.x, largest.y) > LARGEST_CACHED;
        let scales = select(pack2x16float(bitcast<vec2<f32>>(largest) / 127.0), 0x7e00u, bad);
        block_scales[thread] = scales & 0xffffu;
        block_scales[BLOCKS + thread] = scales >> 16u;
    }
    workgroupBarrier();
    for (var i = thread; i < 2u * ROW; i += {{ kernel.threads }}u) {
        let first = i / ROW * BLOCKS;
        if i % ROW < OCTETS {
            let values = head_octet(KEY + i / ROW, i % ROW);
            let scale = unpack2x16float(block_scales[first + i % ROW / 4u]).x;
            cache[row + i] = vec2(to_bytes(values.lo, scale), to_bytes(values.hi, scale));
        } else {
            let at = first + min(4u * (i % ROW - OCTETS) + vec4(0u, 1u, 2u, 3u), vec4(BLOCKS - 1u));
            cache[row + i] = vec2(block_scales[at.x], block_scales[at.z]) | (vec2(block_scales[at.y], block_scales[at.w]) << vec2(16u));
        }
    }
}
{% else %}
fn cached_octet(row: u32, octet: u32) -> Octet {
    let values = head_octet(row, octet);
{% if heads.dtype == "f16" %}
    return floats(select(to_f16(values), vec4(0x7e007e00u), max_abs_bits(values) > bitcast<u32>(65504.0f)));
{% else %}
    return values;
{% endif %}
}

fn store_token(thread: u32, row: u32) {
    for (var i = thread; i < OCTETS; i += {{ kernel.threads }}u) { store_octets(row, i, head_octet(KEY, i), head_octet(VALUE, i)); }
}
{% endif %}
