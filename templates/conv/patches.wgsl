{# The loader that makes a convolution a matmul. Row i is the patch of the image under output pixel i,
   ordered (channel, y, x) like a filter, with zeros outside the image. No patch is ever stored. #}
{% import "lib/dense.wgsl" as dense %}

{% macro loader(name, format, window) %}
{{ dense.scalars(name, format) }}
alias {{ name }}_Raw = vec4<f32>;

// The patch's corner: its address, its y and its x. They wrap below zero, which one comparison then catches.
fn {{ name }}_row(base: u32, pixel: u32) -> vec3<u32> {
    let y = pixel / p.out_width * p.stride_y - p.pad_y;
    let x = pixel % p.out_width * p.stride_x - p.pad_x;
    return vec3(base + y * p.width + x, y, x);
}

fn {{ name }}_fetch(row: vec3<u32>, quad: u32) -> vec4<f32> {
    let k = 4u * quad + vec4(0u, 1u, 2u, 3u);
    let dy = k / {{ window[1] }}u % {{ window[0] }}u * p.dilation_y;
    let dx = k % {{ window[1] }}u * p.dilation_x;
    let at = row.x + k / {{ window[0] * window[1] }}u * p.channel_stride + dy * p.width + dx;
    var raw = vec4(0.0);
    {% for c in "xyzw" %}
    if (k.{{ c }} < p.k) & (row.y + dy.{{ c }} < p.height) & (row.z + dx.{{ c }} < p.width) { raw.{{ c }} = {{ name }}_at(at.{{ c }}); }
    {% endfor %}
    return raw;
}

fn {{ name }}_floats(raw: vec4<f32>) -> vec4<f32> { return raw; }
{% endmacro %}
