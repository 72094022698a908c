{# The gemv of few_row.wgsl with a LoRA adapter, in one dispatch. The first workgroups each take a row of A, and
   publish its product with x in the `mailbox`. By the time that the others have read their weights, those are there.

   Nothing promises that another workgroup runs meanwhile. So after p.polls looks a thread works out what is missing
   itself, in the same order and so with the same bits.

   Parameters: those of few_row.wgsl, and low_rank. #}
{% extends "matmul/few_row.wgsl" %}
{% import "matmul/low_rank.wgsl" as lora %}
{% set rank, narrow = low_rank.ranks | sum, low_rank.format.name == "bf16" %}
{% set loads = 8 %}{# that a thread has in flight for A #}

{% block helpers %}
{{ super() }}
{% for name in ("a", "expansion") %}
var<storage, read> {{ name }}: array<{{ "vec2<u32>" if narrow else "vec4<f32>" }}>;
{% endfor %}
var<storage, read> adapters: array<i32>;
// A word for each rank, UNSET until it is published. No word depends on another, so none needs a fence.
var<storage, read_write> mailbox: array<atomic<u32>>;
var<workgroup> by_lane: array<f32, {{ lanes }}>;

const UNSET = 0xffffffffu;

// A thread's share of a row of A times x. A norm's divisor is left out, since all sums get it in the end.
fn share(row: u32, thread: u32) -> f32 {
    let quads = p.k / 4u;
    var sum = 0.0;
    for (var start = thread; start < quads; start += {{ loads * kernel.threads }}u) {
{% for u in range(loads) %}
        let quad{{ u }} = min(start + {{ u * kernel.threads }}u, quads - 1u);
        let a{{ u }} = a[row * quads + quad{{ u }}];
        let x{{ u }} = x_floats(x_load(x_row(x_start(0u), 0u), quad{{ u }})){{ " * norm_weight(quad%d)" % u if form.norm }};
{% endfor %}
{% for u in range(loads) %}
        sum = select(sum, dot4(x{{ u }}, {{ lora.floats(low_rank.format, "a%d" % u) }}, sum), start + {{ u * kernel.threads }}u < quads);
{% endfor %}
    }
    return sum;
}

fn word_of(sum: f32, chosen: i32) -> u32 { return select(0u, min(bitcast<u32>(sum), UNSET - 1u), chosen >= 0); }

fn received(first_row: u32, first: u32, chosen: i32) -> array<vec4<f32>, 2> {
    var low = vec4(UNSET);
    var high = vec4(UNSET);
    for (var look = 0u; (look < p.polls) & any(max(low, high) == vec4(UNSET)); look++) {
{% for name in ("low", "high") %}
        {{ name }} = vec4({% for i in range(4) %}atomicLoad(&mailbox[p.mailbox_base + first + {{ i + 4 * (name == "high") }}u]), {% endfor %});
{% endfor %}
    }
    if any(max(low, high) == vec4(UNSET)) {
        for (var i = 0u; i < p.eight; i++) {
            var total = 0.0;
            for (var lane = 0u; lane < {{ lanes }}u; lane++) {
                var sum = 0.0;
                for (var thread = lane; thread < {{ kernel.threads }}u; thread += {{ lanes }}u) { sum += share(first_row + first + i, thread); }
                total += sum;
            }
            low = vec4(low.yzw, high.x);
            high = vec4(high.yzw, word_of(total, chosen));
        }
    }
    return array(bitcast<vec4<f32>>(low), bitcast<vec4<f32>>(high));
}
{% endblock %}

{% block main %}
    let chosen = adapters[p.first_token];
    // With one adapter, no load has to wait for that one.
    let adapter = {{ "u32(max(chosen, 0))" if low_rank.several else "0u" }};
    if group < {{ rank }}u {
        sums[thread] = share(adapter * {{ rank }}u + group, thread);
        workgroupBarrier();
        if thread < {{ lanes }}u {
            var sum = 0.0;
{% for i in range(0, kernel.threads, lanes) %}
            sum += sums[thread + {{ i }}u];
{% endfor %}
            by_lane[thread] = sum;
        }
        workgroupBarrier();
        if thread == 0u {
            var total = 0.0;
            for (var lane = 0u; lane < {{ lanes }}u; lane++) { total += by_lane[lane]; }
            atomicStore(&mailbox[p.mailbox_base + group], word_of(total, chosen));
        }
        return;
    }
    let tile = group - {{ rank }}u;
    {
    let group = tile;
{{ super() }}
    }
{% endblock %}

{% block more_terms %}
    for (var first = 8u * slice; first < {{ rank }}u; first += {{ 8 * slices }}u) {
{% for c in range(columns) %}
        let at{{ c }} = ((adapter * p.outputs + p.first_output + min(n0 + {{ c * lanes }}u + lane, p.n - 1u)) * {{ rank }}u + first) / 4u;
        let b{{ c }} = array(expansion[at{{ c }}], expansion[at{{ c }} + 1u]);
{% endfor %}
        let shrunk = received(adapter * {{ rank }}u, first, chosen);
{% for c in range(columns) %}
        let term{{ c }} = dot(shrunk[0], {{ lora.floats(low_rank.format, "b%d[0]" % c) }}) + dot(shrunk[1], {{ lora.floats(low_rank.format, "b%d[1]" % c) }});
    {% if form.epilogue.gated %}
        if first < {{ low_rank.ranks[0] }}u { w_sum{{ c }}_0 += term{{ c }}; } else { up_sum{{ c }}_0 += term{{ c }}; }
    {% else %}
        w_sum{{ c }}_0 += term{{ c }};
    {% endif %}
{% endfor %}
    }
{% endblock %}
