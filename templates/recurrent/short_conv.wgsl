{# A causal convolution along the tokens, for each channel apart. A thread takes one channel of one token, and a
   slot holds the last `taps` - 1 inputs. With `gated`, a row of x holds b, c and x, and the result is
   c * conv(b * x). Otherwise it is silu(conv(x)). With `biased`, the convolution has a bias.

   The thread of a span's first token does all the work that reads the slot, so it can then overwrite it.
   Parameters: taps, gated, biased. #}
{% extends "lib/kernel.wgsl" %}

{% block declarations %}
{% include "lib/activations.wgsl" %}
{% include "recurrent/slots.wgsl" %}
const KEPT = {{ taps - 1 }}u;

var<storage, read> x: array<f32>;
var<storage, read> weight: array<f32>;
{% if biased %}
var<storage, read> bias: array<f32>;
{% endif %}
var<storage, read_write> state: array<f32>;
var<storage, read_write> out: array<f32>;

fn column(token: u32, part: u32, channel: u32) -> f32 {
    return x[p.x_base + token * p.x_stride + part * p.channels + channel];
}

// Input i of a span, where the first KEPT come before its first token.
fn input(span: Span, i: u32, channel: u32) -> f32 {
    if i >= KEPT {
        let token = span.first + i - KEPT;
        return column(token, 0u, channel){{ " * column(token, 2u, channel)" if gated }};
    }
    if span.source == NO_SLOT { return 0.0; }
    return state[span.source * p.state_stride + i * p.channels + channel];
}

fn convolve(span: Span, offset: u32, channel: u32) {
    let token = span.first + offset;
    var sum = {{ "bias[channel]" if biased else "0.0" }};
{% for tap in range(taps) %}
    sum += weight[p.weight_base + channel * {{ taps }}u + {{ tap }}u] * input(span, offset + {{ tap }}u, channel);
{% endfor %}
    out[token * p.channels + channel] = {{ "column(token, 1u, channel) * sum" if gated else "silu(sum)" }};
}

fn store(span: Span, offset: u32, channel: u32) {
    let slot = token_at(span.first + offset).store;
    if slot == NO_SLOT { return; }
    for (var i = 0u; i < KEPT; i++) {
        state[slot * p.state_stride + i * p.channels + channel] = input(span, offset + 1u + i, channel);
    }
}
{% endblock %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    let channel = i % p.channels;
    let token = token_at(i / p.channels);
    if token.count == 0u || (token.offset > 0u && token.offset < KEPT) { return; }
    let span = Span(i / p.channels - token.offset, token.count, token.source, 0u);
    let end = select(token.offset + 1u, min(KEPT, span.count), token.offset == 0u);
    for (var offset = token.offset; offset < end; offset++) {
        convolve(span, offset, channel);
        if offset + 1u < span.count { store(span, offset, channel); }
    }
    if token.offset == 0u { store(span, span.count - 1u, channel); }
{% endblock %}
