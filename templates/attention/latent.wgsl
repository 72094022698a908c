{# Latent attention in f32. For each tile, eight threads score a key together, `unroll` keys each. A thread for each
   head and key turns a score into a weight. Then groups of threads that span a latent add up their share of the
   tile, which the scoring has just brought into the GPU's cache. Parameters: width (the threads), unroll. #}
{% extends "attention/latent_frame.wgsl" %}
{% set lanes, keys, octets = kernel.lanes, kernel.keys, heads.octets %}
{% set each, turns = keys * lanes // width, range(0, octets, 8) %}

{% block helpers %}
const PITCH = THREADS + 4u;  // which spreads eight lines over the banks

var<workgroup> query_tile: array<vec4<f32>, {{ 2 * rows * octets }}>;
var<workgroup> lines: array<f32, {{ 8 * (width + 4) }}>;  // the eighths of scores, and at last the groups' sums
var<workgroup> scores: array<f32, {{ rows * keys }}>;
var<workgroup> weights: array<f32, {{ rows * keys }}>;
var<workgroup> fades: array<f32, {{ rows }}>;

fn staged(row: u32, octet: u32) -> Octet {
    return Octet(query_tile[2u * row * OCTETS + octet], query_tile[(2u * row + 1u) * OCTETS + octet]);
}

// Adds the groups' sums for one quad of a head.
fn merged(quad: u32) -> vec4<f32> {
    var sums = vec4(0.0);
    for (var i = quad / 2u; i < THREADS; i += {{ lanes }}u) {
        let at = quad % 2u * 4u * PITCH + i;
        sums += vec4(lines[at], lines[at + PITCH], lines[at + 2u * PITCH], lines[at + 3u * PITCH]);
    }
    return sums;
}
{% endblock %}

{% block walk %}
    for (var i = thread; i < {{ rows }}u * OCTETS; i += THREADS) {
        let query = scaled(query_octet(token, head0 + i / OCTETS, i % OCTETS), bitcast<f32>(p.scale));
        query_tile[i / OCTETS * OCTETS + i] = query.lo;
        query_tile[i / OCTETS * OCTETS + i + OCTETS] = query.hi;
    }
    let weighs = thread < {{ rows }}u * KEYS;
    let own = thread / {{ lanes }}u * {{ each }}u;
    let value_octet = min(thread % {{ lanes }}u, QUADS / 2u - 1u);
    var largest = MASKED;  // of the head that this thread weighs
    var total = 0.0;  // of the weights that it has made
{% for r in range(rows) %}
    var sums{{ r }} = Octet();
{% endfor %}
    workgroupBarrier();

    for (var key0 = part * KEYS; key0 <= token.position; key0 += stride) {
{% for u in range(unroll) %}
        let start{{ u }} = row_start(token, key0 + thread / 8u + {{ u * width // 8 }}u);
    {% for j in turns %}
        let key{{ u }}_{{ j }} = fetch(start{{ u }}, min(thread % 8u + {{ j }}u, OCTETS - 1u));
    {% endfor %}
    {% for r in range(rows) %}
        var eighth{{ r }}_{{ u }} = 0.0;
    {% endfor %}
{% endfor %}
{% for j in turns %}
        {{ "if thread %% 8u < %du " % (octets - j) if octets - j < 8 }}{
    {% for r in range(rows) %}
            let query{{ r }} = staged({{ r }}u, thread % 8u + {{ j }}u);
        {% for u in range(unroll) %}
            eighth{{ r }}_{{ u }} = dot8(query{{ r }}, floats(key{{ u }}_{{ j }}), eighth{{ r }}_{{ u }});
        {% endfor %}
    {% endfor %}
        }
{% endfor %}
{% for r in range(rows) %}
    {% for u in range(unroll) %}
        lines[thread % 8u * PITCH + thread / 8u + {{ r * keys + u * width // 8 }}u] = eighth{{ r }}_{{ u }};
    {% endfor %}
{% endfor %}
        // A group's keys lie in one page.
        let value_start = row_start(token, key0 + own);
        let later = token.position - min(key0 + own, token.position);
{% for i in range(each) %}
        let value{{ i }} = fetch(value_start + min({{ i }}u, later) * ROW, value_octet);
{% endfor %}
        workgroupBarrier();

        let seen = key0 + thread % KEYS <= token.position;
        var score = 0.0;
        if weighs {
            score = {% for i in range(8) %}lines[{{ i }}u * PITCH + thread]{{ ";" if loop.last else " + " }}{% endfor %}

            scores[thread] = select(MASKED, score, seen);
        }
        workgroupBarrier();
        if weighs {
            var highest = vec4(largest);
            for (var i = 0u; i < KEYS; i += 4u) {
                let at = thread / KEYS * KEYS + i;
                highest = max(highest, vec4(scores[at], scores[at + 1u], scores[at + 2u], scores[at + 3u]));
            }
            let reference = max(max(highest.x, highest.y), max(highest.z, highest.w));
            let fade = exp2(largest - reference);
            let weight = select(0.0, exp2(score - reference), seen);
            largest = reference;
            total = fma(total, fade, weight);
            weights[thread] = weight;
            if thread % KEYS == 0u { fades[thread / KEYS] = fade; }
        }
        workgroupBarrier();

{% for r in range(rows) %}
        sums{{ r }} = scaled(sums{{ r }}, fades[{{ r }}]);
{% endfor %}
{% for i in range(each) %}
    {% for r in range(rows) %}
        sums{{ r }} = plus_scaled(sums{{ r }}, floats(value{{ i }}), weights[own + {{ r * keys + i }}u]);
    {% endfor %}
{% endfor %}
    }

{% for r in range(rows) %}
    workgroupBarrier();
    {% if loop.first %}
    if weighs {
        scores[thread] = largest;
        weights[thread] = total;
    }
    {% endif %}
    {% for i in range(8) %}
    lines[{{ i }}u * PITCH + thread] = sums{{ r }}.{{ "lo" if i < 4 else "hi" }}[{{ i % 4 }}];
    {% endfor %}
    workgroupBarrier();
    if thread < QUADS && head0 + {{ r }}u < p.heads {
        var totals = vec4(0.0);
        for (var i = {{ r * keys }}u; i < {{ (r + 1) * keys }}u; i += 4u) { totals += vec4(weights[i], weights[i + 1u], weights[i + 2u], weights[i + 3u]); }
        store_quad(token.first, head0 + {{ r }}u, part, thread, merged(thread), vec2(scores[{{ r * keys }}], dot(totals, vec4(1.0))));
    }
{% endfor %}
{% endblock %}
