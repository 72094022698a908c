{# Picks the loader of each operand. `named` maps a binding's name to its dataclass in kernels/operands.py. #}
{% import "lib/blocks.wgsl" as blocks %}
{% import "lib/dense.wgsl" as dense %}
{% import "conv/patches.wgsl" as patches %}

{% macro loaders(named, threads, little_else=false) %}
{% if named.values() | selectattr("kind", "eq", "blocks") | list %}
{% include "lib/runs.wgsl" %}
{% endif %}
{% if named.values() | selectattr("patched") | list %}
{% include "matmul/patches.wgsl" %}
{% endif %}
{% for name, operand in named.items() %}

{% if operand.kind == "blocks" %}
{{ blocks.loader(name, operand.format, threads, little_else, operand.cached) }}
{% elif operand.kind == "patches" %}
{{ patches.loader(name, operand.format, operand.window) }}
{% elif operand.kind == "int8" %}
{% include "matmul/load_int8.wgsl" %}
{% elif operand.patched %}
var<storage, read> {{ name }}: array<vec4<u32>>;

alias {{ name }}_Raw = vec4<u32>;

fn {{ name }}_row(start: u32, index: u32) -> u32 { return patch_row(start + index); }
{% else %}
{{ dense.loader(name, operand.format, operand.kind == "aligned") }}
{% endif %}
{% endfor %}
{% endmacro %}

{% macro stage(named) %}
{% for name, operand in named.items() if operand.kind == "blocks" %}
    {{ name }}_stage(thread);
{% endfor %}
{% endmacro %}
