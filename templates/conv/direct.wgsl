{# A convolution with few taps an output, such as a depthwise one. As in the matmul that it stands in for,
   x is the filters, w the images, m an output channel of a group and n a pixel.
   A thread computes `pixels` outputs, one above the other, so that it loads each tap once for all of them.
   Parameters: form, pixels. #}
{% extends "lib/kernel.wgsl" %}
{% import "lib/dense.wgsl" as dense %}
{% import "matmul/batch.wgsl" as batch %}
{% from "matmul/epilogue.wgsl" import output %}
{% set window = form.weights[0].window %}

{% block declarations %}
{{ dense.scalars("x", form.x.format) }}
{{ dense.scalars("w", form.weights[0].format) }}
{{ batch.starts(["x", "w"], form.batch_axes) }}
{{ output(form.epilogue, form.batch_axes, false) }}
{% endblock %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    let column = i % p.out_width;
    let first_row = i / p.out_width % p.bands * {{ pixels }}u;
    let channel = i / p.out_width / p.bands;
    let batch = channel / p.m;
    var tap = x_start(batch) + channel % p.m * p.x_row_stride;
    var image = w_start(batch);
{% for j in range(pixels) %}
    var sum{{ j }} = 0.0;
{% endfor %}
    for (var k = 0u; k < p.k; k += {{ window[0] * window[1] }}u) {
        for (var ky = 0u; ky < {{ window[0] }}u; ky++) {
            for (var kx = 0u; kx < {{ window[1] }}u; kx++) {
                // Coordinates wrap below zero, which one comparison then catches.
                let at_x = column * p.stride_x + kx * p.dilation_x - p.pad_x;
                let weight = x_at(tap);
                tap += p.x_k_stride;
{% for j in range(pixels) %}
                let y{{ j }} = (first_row + {{ j }}u) * p.stride_y + ky * p.dilation_y - p.pad_y;
                var value{{ j }} = 0.0;
                if (at_x < p.width) & (y{{ j }} < p.height) { value{{ j }} = w_at(image + y{{ j }} * p.width + at_x); }
                sum{{ j }} = fma(weight, value{{ j }}, sum{{ j }});
{% endfor %}
            }
        }
        image += p.channel_stride;
    }
    let starts = output_starts(batch);
{% for j in range(pixels) %}
    let n{{ j }} = (first_row + {{ j }}u) * p.out_width + column;
    if n{{ j }} < p.n { finish(starts, channel % p.m, n{{ j }}, sum{{ j }}); }
{% endfor %}
{% endblock %}
