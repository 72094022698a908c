{# Mamba-2's recurrence, and its gate. With dt = softplus(step + bias), each token does

       S = exp(dt * A) * S + B (dt * x)';    y = (S'C + D * x) * silu(z)

   The columns of S are independent, so a workgroup takes a few of one head of one span, and `parts` threads keep a
   column in registers. No state depends on a sum, so the threads meet only once for each tile of tokens, while the
   next tile's inputs are in flight.

   A row of `mixed` has the heads of x, and then B and C for each group of heads. One of `projected` starts with z,
   and has the heads' steps at p.steps_column. `rates` has each head's A, then its D, then its bias.
   Parameters: state_size, head_size, parts, tokens (of a tile). #}
{% extends "lib/kernel.wgsl" %}
{% set quads, columns, threads, tile = state_size // 4, kernel.columns, kernel.threads, tokens %}
{% set own_quads = range(quads // parts) %}
{% set vector_starts, value_starts = range(0, 2 * tile * quads, threads), range(0, tile * columns, threads) %}

{% block declarations %}
{% include "lib/activations.wgsl" %}
{% include "recurrent/softplus.wgsl" %}
{% include "recurrent/slots.wgsl" %}
const QUADS = {{ quads }}u;
const HEAD_SIZE = {{ head_size }}u;
const COLUMNS = {{ columns }}u;
const THREADS = {{ threads }}u;
const TILE = {{ tile }}u;

var<storage, read> mixed: array<f32>;
var<storage, read> projected: array<f32>;
var<storage, read> rates: array<f32>;
var<storage, read_write> state: array<vec4<f32>>;
var<storage, read_write> out: array<f32>;

var<workgroup> vectors: array<vec4<f32>, {{ 2 * tile * quads }}>;  // B and C of each token
var<workgroup> factors: array<vec2<f32>, {{ tile * columns }}>;  // dt * x, and the decay
var<workgroup> stores: array<u32, TILE>;
var<workgroup> sums: array<f32, {{ tile * threads }}>;

// One thread's share of a tile.
struct Fetched {
    vectors: array<vec4<f32>, {{ vector_starts | length }}>,
    values: array<vec3<f32>, {{ value_starts | length }}>,  // x, z and the step
    store: u32,
}

// Tokens past `last` repeat it. `column` is the thread's own.
fn fetch(thread: u32, first: u32, last: u32, head: u32, column: u32) -> Fetched {
    let b_column = p.heads * HEAD_SIZE + head / (p.heads / p.head_groups) * 4u * QUADS;
    var fetched: Fetched;
{% for start in vector_starts %}
    {
        let i = thread + {{ start }}u;
        let row = p.mixed_base + min(first + i / (2u * QUADS), last) * p.mixed_stride;
        let at = row + b_column + 4u * (i / QUADS % 2u * p.head_groups * QUADS + i % QUADS);
        fetched.vectors[{{ loop.index0 }}] = vec4(mixed[at], mixed[at + 1u], mixed[at + 2u], mixed[at + 3u]);
    }
{% endfor %}
{% for start in value_starts %}
    {
        let token = min(first + (thread + {{ start }}u) / COLUMNS, last);
        let row = p.projected_base + token * p.projected_stride;
        let at = head * HEAD_SIZE + column;
        fetched.values[{{ loop.index0 }}] = vec3(mixed[p.mixed_base + token * p.mixed_stride + at], projected[row + at], projected[row + p.steps_column + head]);
    }
{% endfor %}
    fetched.store = token_at(min(first + thread % TILE, last)).store;
    return fetched;
}
{% endblock %}

{% block main %}
{% set columns_of_head = "HEAD_SIZE" %}
{% include "recurrent/column.wgsl" %}
    let rate = rates[head];
    let skip = rates[p.heads + head];
    let bias = rates[2u * p.heads + head];
    var fetched = fetch(thread, span.first, last, head, column);
{% for j in own_quads %}
    var s{{ j }} = vec4(0.0);
{% endfor %}
    if span.source != NO_SLOT {
{% for j in own_quads %}
        s{{ j }} = state[span.source * slot_size + place + {{ j }}u * HEAD_SIZE];
{% endfor %}
    }

    for (var first = span.first; first <= last; first += TILE) {
        let count = min(last + 1u - first, TILE);
{% for start in vector_starts %}
        if thread + {{ start }}u < 2u * TILE * QUADS { vectors[thread + {{ start }}u] = fetched.vectors[{{ loop.index0 }}]; }
{% endfor %}
{% for start in value_starts %}
        let value{{ start }} = fetched.values[{{ loop.index0 }}];
        if thread + {{ start }}u < TILE * COLUMNS {
            let dt = softplus(value{{ start }}.z + bias);
            factors[thread + {{ start }}u] = vec2(dt * value{{ start }}.x, exp(max(rate * dt, -128.0)));
        }
{% endfor %}
        if thread < TILE { stores[thread] = fetched.store; }
        if first + TILE <= last { fetched = fetch(thread, first + TILE, last, head, column); }
        workgroupBarrier();

        for (var t = 0u; t < count; t++) {
            let f = factors[t * COLUMNS + lane];
            let store = stores[t];
            let b = 2u * t * QUADS + first_quad;
            var y = vec4(0.0);
{% for j in own_quads %}
            s{{ j }} = fma(s{{ j }}, vec4(f.y), vectors[b + {{ j }}u] * f.x);
            y = fma(s{{ j }}, vectors[b + QUADS + {{ j }}u], y);
{% endfor %}
            sums[t * THREADS + thread] = (y.x + y.y) + (y.z + y.w);
            if store != NO_SLOT && wanted_column == column {
{% for j in own_quads %}
                state[store * slot_size + place + {{ j }}u * HEAD_SIZE] = s{{ j }};
{% endfor %}
            }
        }
        workgroupBarrier();

{% for start in value_starts %}
        let t{{ start }} = (thread + {{ start }}u) / COLUMNS;
        if t{{ start }} < count && wanted_column == column {
            var y = skip * value{{ start }}.x;
    {% for part in range(parts) %}
            y += sums[t{{ start }} * THREADS + {{ part }}u * COLUMNS + lane];
    {% endfor %}
            out[((first + t{{ start }}) * p.heads + head) * HEAD_SIZE + column] = y * silu(value{{ start }}.y);
        }
{% endfor %}
    }
{% endblock %}
