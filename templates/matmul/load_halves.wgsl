{# The loader of the activations that round_f16.wgsl wrote: eight at a time. A fetch past p.k repeats the last. #}
var<storage, read> x: array<vec4<u32>>;

alias x_Raw = vec4<u32>;

fn x_row(batch: u32, index: u32) -> u32 { return (batch * p.m + index) * ((p.k + 7u) / 8u); }

fn x_fetch(row: u32, octet: u32) -> vec4<u32> { return x[row + min(octet, (p.k - 1u) / 8u)]; }
