{# The gated delta rule. With q and k of length 1, each token does

       S = decay * S;    S += k * (beta * (v - S'k))';    y = S'q / sqrt(key_size)

   The columns of S are independent, so a workgroup takes a few of one value head of one span. `parts` threads keep
   a column in registers, and their sums meet once a token. The inputs come to shared memory a tile of tokens at a
   time, and the next tile's are in flight meanwhile.

   A row of `qkv` has the heads of q, k and v, and one of `gates` has those of z, then beta and alpha for each head.
   `rates` has each head's -A, and then its bias of alpha. Parameters: key_size, value_size, parts, tokens (of a tile). #}
{% extends "lib/kernel.wgsl" %}
{% set quads, columns, threads, tile = key_size // 4, kernel.columns, kernel.threads, tokens %}
{% set own_quads = range(quads // parts) %}
{% set quad_starts, value_starts = range(0, tile * quads, threads), range(0, tile * columns, threads) %}

{% block declarations %}
{% include "lib/activations.wgsl" %}
{% include "recurrent/softplus.wgsl" %}
{% include "recurrent/slots.wgsl" %}
const QUADS = {{ quads }}u;
const VALUE_SIZE = {{ value_size }}u;
const COLUMNS = {{ columns }}u;
const THREADS = {{ threads }}u;
const TILE = {{ tile }}u;
const SHARES = {{ kernel.shares }}u;  // of a sum over q and k

var<storage, read> qkv: array<f32>;
var<storage, read> gates: array<f32>;
var<storage, read> rates: array<f32>;
var<storage, read_write> state: array<vec4<f32>>;
var<storage, read_write> out: array<f32>;

// What a token's step needs beside its vectors. The units are the factors that give q and k a length of 1.
struct Factors { decay: f32, beta: f32, query_unit: f32, key_unit: f32, query_dot_key: f32, store: u32 }

var<workgroup> queries: array<vec4<f32>, {{ tile * quads }}>;
var<workgroup> keys: array<vec4<f32>, {{ tile * quads }}>;
var<workgroup> values: array<f32, {{ tile * columns }}>;
var<workgroup> factors: array<Factors, {{ tile }}>;
var<workgroup> dots: array<vec3<f32>, {{ tile * kernel.shares }}>;  // q.q, k.k and q.k
var<workgroup> sums: array<vec2<f32>, {{ 2 * threads }}>;  // S'q and S'k, of an even and an odd token

// One thread's share of a tile.
struct Fetched {
    queries: array<vec4<f32>, {{ quad_starts | length }}>,
    keys: array<vec4<f32>, {{ quad_starts | length }}>,
    values: array<f32, {{ value_starts | length }}>,
    beta: f32,
    alpha: f32,
    store: u32,
}

fn quad_at(at: u32) -> vec4<f32> { return vec4(qkv[at], qkv[at + 1u], qkv[at + 2u], qkv[at + 3u]); }

// Tokens past `last` repeat it. `column` is the thread's own.
fn fetch(thread: u32, first: u32, last: u32, head: u32, column: u32) -> Fetched {
    let key_width = p.key_heads * {{ key_size }}u;
    var fetched: Fetched;
{% for start in quad_starts %}
    {
        let i = thread + {{ start }}u;
        let at = min(first + i / QUADS, last) * p.qkv_stride + head % p.key_heads * {{ key_size }}u + i % QUADS * 4u;
        fetched.queries[{{ loop.index0 }}] = quad_at(at);
        fetched.keys[{{ loop.index0 }}] = quad_at(at + key_width);
    }
{% endfor %}
    let value = 2u * key_width + head * VALUE_SIZE + column;
{% for start in value_starts %}
    fetched.values[{{ loop.index0 }}] = qkv[min(first + (thread + {{ start }}u) / COLUMNS, last) * p.qkv_stride + value];
{% endfor %}
    let token = min(first + thread % TILE, last);
    let beta_at = p.gates_base + token * p.gates_stride + p.heads * VALUE_SIZE + head;
    fetched.beta = gates[beta_at];
    fetched.alpha = gates[beta_at + p.heads];
    fetched.store = token_at(token).store;
    return fetched;
}

fn stage(thread: u32, fetched: Fetched, rate: f32, alpha_bias: f32) {
    workgroupBarrier();
{% for start in quad_starts %}
    if thread + {{ start }}u < TILE * QUADS {
        queries[thread + {{ start }}u] = fetched.queries[{{ loop.index0 }}];
        keys[thread + {{ start }}u] = fetched.keys[{{ loop.index0 }}];
    }
{% endfor %}
{% for start in value_starts %}
    if thread + {{ start }}u < TILE * COLUMNS { values[thread + {{ start }}u] = fetched.values[{{ loop.index0 }}]; }
{% endfor %}
    workgroupBarrier();
    for (var i = thread; i < TILE * SHARES; i += THREADS) {
        var total = vec3(0.0);
        for (var j = i % SHARES; j < QUADS; j += SHARES) {
            let q = queries[i / SHARES * QUADS + j];
            let k = keys[i / SHARES * QUADS + j];
            total += vec3(dot(q, q), dot(k, k), dot(q, k));
        }
        dots[i] = total;
    }
    workgroupBarrier();
    if thread < TILE {
        var total = vec3(0.0);
        for (var j = 0u; j < SHARES; j++) { total += dots[thread * SHARES + j]; }
        let units = inverseSqrt(total.xy + 1e-6);
        let decay = exp(max(rate * softplus(fetched.alpha + alpha_bias), -128.0));
        factors[thread] = Factors(decay, sigmoid(fetched.beta), units.x, units.y, total.z, fetched.store);
    }
}
{% endblock %}

{% block main %}
{% set columns_of_head = "VALUE_SIZE" %}
{% include "recurrent/column.wgsl" %}
    let rate = rates[head];
    let alpha_bias = rates[p.heads + head];
    var fetched = fetch(thread, span.first, last, head, column);
{% for j in own_quads %}
    var s{{ j }} = vec4(0.0);
{% endfor %}
    if span.source != NO_SLOT {
{% for j in own_quads %}
        s{{ j }} = state[span.source * slot_size + place + {{ j }}u * VALUE_SIZE];
{% endfor %}
    }

    for (var first = span.first; first <= last; first += TILE) {
        stage(thread, fetched, rate, alpha_bias);
        if first + TILE <= last { fetched = fetch(thread, first + TILE, last, head, column); }
        for (var t = 0u; t < min(last + 1u - first, TILE); t++) {
            var by_query = vec4(0.0);
            var by_key = vec4(0.0);
{% for j in own_quads %}
            let k{{ j }} = keys[t * QUADS + first_quad + {{ j }}u];
            by_key = fma(s{{ j }}, k{{ j }}, by_key);
            by_query = fma(s{{ j }}, queries[t * QUADS + first_quad + {{ j }}u], by_query);
{% endfor %}
            let row = t % 2u * THREADS;
            sums[row + thread] = vec2(dot(by_query, vec4(1.0)), dot(by_key, vec4(1.0)));
            workgroupBarrier();
            let f = factors[t];
            var sum = vec2(0.0);
{% for part in range(parts) %}
            sum += sums[row + {{ part }}u * COLUMNS + lane];
{% endfor %}
            let update = f.beta * f.key_unit * (values[t * COLUMNS + lane] - f.decay * f.key_unit * sum.y);
{% for j in own_quads %}
            s{{ j }} = fma(k{{ j }}, vec4(update), s{{ j }} * f.decay);
{% endfor %}
            if thread < COLUMNS && wanted_column == column {
                let y = (f.decay * sum.x + f.query_dot_key * update) * f.query_unit * {{ key_size ** -0.5 }};
                out[((first + t) * p.heads + head) * VALUE_SIZE + column] = y;
            }
            if f.store != NO_SLOT && wanted_column == column {
{% for j in own_quads %}
                state[f.store * slot_size + place + {{ j }}u * VALUE_SIZE] = s{{ j }};
{% endfor %}
            }
        }
    }
{% endblock %}
