{# The gated delta rule, and the gated RMS norm of its result. With q and k of length 1, each token does

       S = decay * S;    S += k * (beta * (v - S'k))';    y = S'q / sqrt(key_size)

   A workgroup takes one value head of one span, and a thread keeps one column of S in registers, so that tokens
   follow each other without a barrier. Their inputs come to shared memory `tile` tokens at a time.

   A row of `qkv` has the heads of q, k and v, and one of `gates` has those of z, then beta and alpha for each head.
   `rates` has each head's -A, and then its bias of alpha. Parameters: key_size, value_size. #}
{% extends "lib/kernel.wgsl" %}
{% set quads, tile, parts = key_size // 4, kernel.tokens, kernel.parts %}

{% block declarations %}
{% include "lib/activations.wgsl" %}
{% include "recurrent/slots.wgsl" %}
const QUADS = {{ quads }}u;
const COLUMNS = {{ value_size }}u;
const PARTS = {{ parts }}u;  // of a sum over a head

var<storage, read> qkv: array<f32>;
var<storage, read> gates: array<f32>;
var<storage, read> rates: array<f32>;
var<storage, read> norm: array<f32>;
var<storage, read_write> state: array<vec4<f32>>;
var<storage, read_write> out: array<f32>;

var<workgroup> queries: array<vec4<f32>, {{ tile * quads }}>;
var<workgroup> keys: array<vec4<f32>, {{ tile * quads }}>;
var<workgroup> values: array<f32, {{ tile * value_size }}>;  // v, and then y
var<workgroup> steps: array<vec2<f32>, {{ tile }}>;  // decay and beta
var<workgroup> stores: array<u32, {{ tile }}>;
var<workgroup> dots: array<vec3<f32>, {{ tile * parts }}>;  // q.q, k.k and q.k
var<workgroup> squares: array<f32, {{ tile * parts }}>;

fn quad_at(at: u32) -> vec4<f32> { return vec4(qkv[at], qkv[at + 1u], qkv[at + 2u], qkv[at + 3u]); }

fn gate_at(token: u32, column: u32) -> f32 { return gates[p.gates_base + token * p.gates_stride + column]; }

// A GPU's `log` has few correct digits near 1, where slow heads need them.
fn softplus(x: f32) -> f32 {
    let e = exp(-min(abs(x), 128.0));
    return relu(x) + select(log(1.0 + e), e * (1.0 - e * (0.5 - e * (1.0 / 3.0 - e / 4.0))), e < 0.03);
}

fn load_tile(thread: u32, first: u32, count: u32, head: u32) {
    let key_width = p.key_heads * {{ key_size }}u;
    for (var i = thread; i < count * QUADS; i += COLUMNS) {
        let at = (first + i / QUADS) * p.qkv_stride + head % p.key_heads * {{ key_size }}u + i % QUADS * 4u;
        queries[i] = quad_at(at);
        keys[i] = quad_at(at + key_width);
    }
{% for t in range(tile) %}
    values[{{ t }}u * COLUMNS + thread] = qkv[(first + min({{ t }}u, count - 1u)) * p.qkv_stride + 2u * key_width + head * COLUMNS + thread];
{% endfor %}
    for (var t = thread; t < count; t += COLUMNS) {
        let beta = gate_at(first + t, p.heads * COLUMNS + head);
        let alpha = gate_at(first + t, p.heads * (COLUMNS + 1u) + head) + rates[p.heads + head];
        steps[t] = vec2(exp(max(rates[head] * softplus(alpha), -128.0)), sigmoid(beta));
        stores[t] = token_at(first + t).store;
    }
    workgroupBarrier();
    for (var i = thread; i < count * PARTS; i += COLUMNS) {
        var sums = vec3(0.0);
        for (var j = i % PARTS; j < QUADS; j += PARTS) {
            let q = queries[i / PARTS * QUADS + j];
            let k = keys[i / PARTS * QUADS + j];
            sums += vec3(dot(q, q), dot(k, k), dot(q, k));
        }
        dots[i] = sums;
    }
    workgroupBarrier();
}

fn store_tile(thread: u32, first: u32, count: u32, head: u32) {
{% for t in range(tile) %}
    let z{{ t }} = gate_at(first + min({{ t }}u, count - 1u), head * COLUMNS + thread);
{% endfor %}
    workgroupBarrier();
    for (var i = thread; i < count * PARTS; i += COLUMNS) {
        var sum = 0.0;
        for (var j = i % PARTS; j < COLUMNS; j += PARTS) {
            let y = values[i / PARTS * COLUMNS + j];
            sum += y * y;
        }
        squares[i] = sum;
    }
    workgroupBarrier();
{% for t in range(tile) %}
    if {{ t }}u < count { store_result(thread, first, {{ t }}u, head, z{{ t }}); }
{% endfor %}
}

fn store_result(thread: u32, first: u32, t: u32, head: u32, z: f32) {
    var sum = 0.0;
    for (var j = 0u; j < PARTS; j++) { sum += squares[t * PARTS + j]; }
    let normed = values[t * COLUMNS + thread] * inverseSqrt(sum / f32(COLUMNS) + bitcast<f32>(p.eps)) * norm[thread];
    out[((first + t) * p.heads + head) * COLUMNS + thread] = normed * silu(z);
}
{% endblock %}

{% block main %}
    let head = group % p.heads;
    let span = span_at(group / p.heads);
    if span.count == 0u { return; }
    let slot_size = p.heads * QUADS * COLUMNS;
    let column = head * QUADS * COLUMNS + thread;
{% for j in range(quads) %}
    var s{{ j }} = vec4(0.0);
{% endfor %}
    if span.source != NO_SLOT {
{% for j in range(quads) %}
        s{{ j }} = state[span.source * slot_size + column + {{ j }}u * COLUMNS];
{% endfor %}
    }

    for (var done = 0u; done < span.count; done += {{ tile }}u) {
        let count = min(span.count - done, {{ tile }}u);
        load_tile(thread, span.first + done, count, head);
        for (var t = 0u; t < count; t++) {
            var sums = vec3(0.0);
            for (var j = 0u; j < PARTS; j++) { sums += dots[t * PARTS + j]; }
            let unit = inverseSqrt(sums.xy + 1e-6);  // the factors that give q and k a length of 1
            var by_query = vec4(0.0);
            var by_key = vec4(0.0);
{% for j in range(quads) %}
            by_query = fma(s{{ j }}, queries[t * QUADS + {{ j }}u], by_query);
            by_key = fma(s{{ j }}, keys[t * QUADS + {{ j }}u], by_key);
{% endfor %}
            let decay = steps[t].x;
            let error = values[t * COLUMNS + thread] - decay * unit.y * dot(by_key, vec4(1.0));
            let update = steps[t].y * unit.y * error;
            values[t * COLUMNS + thread] = (decay * dot(by_query, vec4(1.0)) + sums.z * update) * unit.x * {{ key_size ** -0.5 }};
{% for j in range(quads) %}
            s{{ j }} = fma(keys[t * QUADS + {{ j }}u], vec4(update), s{{ j }} * decay);
{% endfor %}
            let slot = stores[t];
            if slot != NO_SLOT {
{% for j in range(quads) %}
                state[slot * slot_size + column + {{ j }}u * COLUMNS] = s{{ j }};
{% endfor %}
            }
        }
        store_tile(thread, span.first + done, count, head);
    }
{% endblock %}
