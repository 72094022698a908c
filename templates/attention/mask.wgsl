{# The mask rule. A row is one query head of one token, and sees at most the keys from `first` up to `end`.
   Scores are in units of log2. Needs: form. #}
{% import "lib/dense.wgsl" as dense %}
const MASKED = -3e38;
const LOG2_E = 1.4426950408889634;

struct Row { first: u32, end: u32, mask: u32 }

{% if form.rule == "explicit" %}
{{ dense.scalars("mask", form.mask) }}
var<storage, read> spans: array<vec2<u32>>;

{% endif %}
fn row_of(sequence: u32, head: u32, position: u32, token: u32) -> Row {
{% if form.rule == "none" %}
    return Row(0u, p.context, 0u);
{% elif form.ahead %}
    return Row(max(position + 1u, p.window) - p.window, batch[p.places + token].w, 0u);
{% elif form.rule == "causal" %}
    return Row(max(position + 1u, p.window) - p.window, min(position + 1u, p.context), 0u);
{% else %}
    let span = spans[sequence * p.spans_stride0 + head * p.spans_stride1 + position * p.spans_stride2];
    let start = p.mask_base + sequence * p.mask_stride0 + head * p.mask_stride1 + position * p.mask_stride2;
    return Row(span.x, span.y, start);
{% endif %}
}

fn masked(score: f32, row: Row, key: u32) -> f32 {
    let inside = key - row.first < row.end - row.first;
{% if form.rule != "explicit" %}
    return select(MASKED, score, inside);
{% else %}
    let at = row.mask + min(key, p.context - 1u) * p.mask_stride3;
    {% if form.mask.name == "i32" %}
    return select(MASKED, score, inside & (mask_bits(at) != 0u));
    {% else %}
    let added = mask_at(at);
    let bounded = select(added, -1e37, added < -1e37);
    return select(MASKED, score + bounded * LOG2_E, inside & (bitcast<u32>(added) != 0xff800000u));
    {% endif %}
{% endif %}
}

fn weight_of(score: f32, reference: f32) -> f32 { return select(exp2(score - reference), 0.0, score == MASKED); }
