{# The format macros as users' kernels see them, documented in docs/own-kernels.md.

   readers(threads, NAME=dtype, ...)   declares an input for each NAME, in order
   NAME_run(row, run)                  values 32 * run to 32 * run + 31 of a row, with zeros past its end
   start_readers(thread)               copies codebooks to shared memory; every thread calls it first #}
{% import "lib/blocks.wgsl" as blocks %}
{% import "lib/dense.wgsl" as dense %}

{% macro readers(threads) %}
{% set quantized = [] %}
{% for name, dtype in kwargs.items() %}
{% set format = cera.lookup(dtype) %}
{% if format.quantized %}
{% if not quantized %}
{% include "lib/runs.wgsl" %}
{% endif %}
{% set _ = quantized.append(name) %}
{{ cera.with_own_k(blocks.loader(name, format, threads), name) }}
{% else %}
{{ cera.with_own_k(dense.loader(name, format, false), name) }}
{% endif %}
fn {{ name }}_run(row: u32, run: u32) -> array<vec4<f32>, 8> {
    let start = {{ name }}_row(0u, row);
{% if format.quantized %}
    let unpacked = {{ name }}_unpack({{ name }}_fetch(start, run), start, run);
{% endif %}
    return array(
{% for i in range(8) %}
    {% if format.quantized %}
        {{ name }}_floats(unpacked, {{ (i >= 4) | lower }}, {{ i % 4 }}u),
    {% else %}
        {{ name }}_floats({{ name }}_fetch(start, 8u * run + {{ i }}u)),
    {% endif %}
{% endfor %}
    );
}

{% endfor %}
fn start_readers(thread: u32) {
{% for name in quantized %}
    {{ name }}_stage(thread);
{% endfor %}
}
{% endmacro %}
