{# The loader of the activations that round_int8.wgsl wrote. A fetch past p.k repeats the last run. #}
var<storage, read> x: array<vec4<u32>>;
var<storage, read> x_scales: array<vec2<u32>>;

alias x_Raw = Rounded;

fn x_row(start: u32, index: u32) -> u32 { return (start + index) * (p.k / 32u); }

fn x_fetch(row: u32, run: u32) -> Rounded {
    let at = row + min(run, p.k / 32u - 1u);
    let scale_and_sums = x_scales[at];
    return Rounded(x[2u * at], x[2u * at + 1u], bitcast<f32>(scale_and_sums.x), bitcast<i32>(scale_and_sums.y));
}
