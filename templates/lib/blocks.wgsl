{# The loader of a quantized matrix with rows of p.k weights, in the layout of formats/layout.py.

   NAME_row(base, index)        where a row starts
   NAME_load(row, run)          the run's bytes, unread, so that the load can be in flight meanwhile
   NAME_fetch(row, run)         the same, with the last run for those past p.k
   NAME_unpack(raw, row, run)   the Run; runs past p.k are zero
   NAME_floats(run, half, i)    weights 4i to 4i + 3 of one half of a Run
   NAME_stage(thread)           copies the codebook to shared memory; every thread calls it first

   `little_else` says that unpacking is most of the kernel's work. With `cached`, a thread that sets
   NAME_in_cache loads from NAME_cache, which has the same layout. #}
{% macro loader(name, format, threads, little_else=false, cached=false) %}
{% set codebook = name ~ "_codebook" %}
{% set entries, words = format.codebook().shape if format.codebook else (0, 0) %}
{% set runs = format.block // 32 %}
var<storage, read> {{ name }}: array<vec4<u32>>;
{% if cached %}
var<storage, read> {{ name }}_cache: array<vec4<u32>>;
var<private> {{ name }}_in_cache: bool;
{% endif %}
{% if entries %}
var<workgroup> {{ codebook }}: array<{{ "u32" if words == 1 else "vec2<u32>" }}, {{ entries }}>;
{% endif %}

fn {{ name }}_stage(thread: u32) {
{% if entries %}
    for (var i = thread; i < {{ entries * words // 4 }}u; i += {{ threads }}u) {
        let words = {{ name }}[i];
    {% for part in ("x", "y", "z", "w") if words == 1 %}
        {{ codebook }}[4u * i + {{ loop.index0 }}u] = words.{{ part }};
    {% else %}
        {{ codebook }}[2u * i] = words.xy;
        {{ codebook }}[2u * i + 1u] = words.zw;
    {% endfor %}
    }
    workgroupBarrier();
{% endif %}
}

// The tile's first vector, and the row within the tile.
fn {{ name }}_row(base: u32, index: u32) -> vec2<u32> {
    let tile_size = (p.k / {{ format.block }}u * {{ format.block_bytes }}u + 1u) / 2u;
    let row = base + index * p.{{ name }}_row_stride;
    return vec2({{ entries * words // 4 }}u + row / 8u * tile_size, row % 8u);
}

struct {{ name }}_Raw {
{% for plane in format.planes %}
    {{ plane.name }}: {{ {16: "vec4<u32>", 8: "vec2<u32>"}.get(plane.unit, "u32") }},
{% endfor %}
}

fn {{ name }}_load(row: vec2<u32>, run: u32) -> {{ name }}_Raw {
    var raw: {{ name }}_Raw;
{% for buffer in [name ~ "_cache"] * cached + [name] %}
    {{ "else " if not loop.first }}{{ "if %s_in_cache " % name if not loop.last }}{
{% for plane in format.planes %}
    {
        let start = row.x + p.k / {{ format.block }}u * {{ format.planes[:loop.index0] | sum("size") // 2 }}u;
        let i = run / {{ runs // plane.parts }}u;
    {% if plane.unit == 16 %}
        raw.{{ plane.name }} = {{ buffer }}[start + row.y + 8u * i];
    {% elif plane.unit == 8 %}
        let at = start + row.y / 2u + 4u * i;
        raw.{{ plane.name }} = vec2({{ buffer }}[at][row.y % 2u * 2u], {{ buffer }}[at][row.y % 2u * 2u + 1u]);
    {% elif plane.unit == 4 %}
        raw.{{ plane.name }} = {{ buffer }}[start + row.y / 4u + 2u * i][row.y % 4u];
    {% elif plane.unit == 2 %}
        raw.{{ plane.name }} = {{ buffer }}[start + i][row.y / 2u];
    {% else %}
        raw.{{ plane.name }} = {{ buffer }}[start + i / 2u][i % 2u * 2u + row.y / 4u];
    {% endif %}
    }
{% endfor %}
    }
{% endfor %}
    return raw;
}

fn {{ name }}_fetch(row: vec2<u32>, run: u32) -> {{ name }}_Raw { return {{ name }}_load(row, min(run, p.k / 32u - 1u)); }

fn {{ name }}_decode(raw: {{ name }}_Raw, row: vec2<u32>, run: u32) -> Run {
{% for plane in format.planes %}
    {% if plane.unit < 4 %}
    let {{ plane.name }} = (raw.{{ plane.name }} >> (row.y * {{ 8 * plane.unit }}u % 32u)) & {{ 256 ** plane.unit - 1 }}u;
    {% else %}
    let {{ plane.name }} = raw.{{ plane.name }};
    {% endif %}
{% endfor %}
{% filter indent(4, true) %}
{% include "formats/" ~ format.name ~ ".wgsl" %}
{% endfilter %}
}

fn {{ name }}_unpack(raw: {{ name }}_Raw, row: vec2<u32>, run: u32) -> Run {
    let w = {{ name }}_decode(raw, row, run);
    let inside = run < p.k / 32u;
    return Run(w.lo, w.hi, select(vec2(0.0), w.scale, inside), select(vec2(0.0), w.offset, inside), w.gain);
}

// Four bytes as (byte - zero) / 8192. ORing a byte into a mantissa and subtracting is several times faster
// than a conversion, and the small factor keeps a sum of 32 products with any finite x finite.
fn {{ name }}_steps(word: u32) -> vec4<f32> {
    let bytes = word{{ " ^ 0x80808080u" if format.signed }};
    let fields = vec4(vec2(bytes), vec2(bytes >> 16u)) & vec4(0xffu, 0xff00u, 0xffu, 0xff00u);
    let biased = bitcast<vec4<f32>>(fields | vec4(0x44800000u, 0x40800000u, 0x44800000u, 0x40800000u));
    {% set zero = (128 if format.signed else format.zero) / 8192 %}
    return biased - vec2({{ 1024 + zero }}, {{ 4 + zero }}).xyxy;
}

fn {{ name }}_floats(w: Run, second: bool, i: u32) -> vec4<f32> {
    let steps = {{ name }}_steps(select(w.lo, w.hi, second)[i]);
    let scale = select(w.scale.x, w.scale.y, second) * 8192.0;
{% if format.offsets %}
    return fma(steps, vec4(scale), vec4(select(w.offset.x, w.offset.y, second)));
{% else %}
    return steps * scale{{ " * w.gain" if format.wide }};
{% endif %}
}
{% endmacro %}
