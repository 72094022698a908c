{# The loader of the activations that round_f16.wgsl wrote: eight at a time, with zeros past p.k. #}
var<storage, read> x: array<vec4<u32>>;

alias x_Raw = vec4<u32>;

fn x_row(batch: u32, index: u32) -> u32 { return (batch * p.m + index) * ((p.k + 7u) / 8u); }

fn x_fetch(row: u32, octet: u32) -> vec4<u32> {
    var raw = vec4(0u);
    if octet < (p.k + 7u) / 8u { raw = x[row + octet]; }
    return raw;
}
