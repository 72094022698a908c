{# The loader of the activations that round_f16.wgsl wrote: eight at a time, up to p.padded_k. #}
var<storage, read> x: array<vec4<u32>>;

alias x_Raw = vec4<u32>;

fn x_row(start: u32, index: u32) -> u32 { return f16_row(start + index); }
