{# The frame of the kernels that give a thread to each output, and read an image around it. For output i,
   row_address(i) and column_address(i) are the corner of its window in the padded image, and corner_address(i) is where
   that pixel would lie in x's storage if there were no padding.

   This launch holds the elements p.first to p.first + p.held of that storage. A storage in several bindings takes a
   launch for each, and p.resumes in all but the first. Parameters: x (how it is accessed), rank. #}
{% extends "lib/kernel.wgsl" %}
{% import "lib/elements.wgsl" as elements %}
{% import "lib/strided.wgsl" as strided %}

{% block declarations %}
{% include "lib/functions.wgsl" %}

{{ elements.conversions() }}
{{ elements.reader("x", x) }}
var<storage, read_write> out: array<f32>;

{{ strided.addresses(["corner", "row", "column", "out"], rank) }}
// The pixel at (dy, dx) from the corner, if it is in the image and in this launch. Coordinates wrap below zero.
fn pixel(i: u32, dy: u32, dx: u32, otherwise: f32) -> f32 {
    let shift = vec2(dy - p.pad_y, dx - p.pad_x);
    let at = corner_address(i) + shift.x * p.y_step + shift.y * p.x_step - p.first;
    let inside = (row_address(i) + shift.x < p.height) & (column_address(i) + shift.y < p.width) & (at < p.held);
    return select(otherwise, f32(x_values(vec4(select(0u, at, inside))).x), inside);
}
{% endblock %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    let at = out_address(i);
{% block output %}{% endblock %}
{% endblock %}
