{# An RMS norm of x inside a kernel that rounds it. #}

{# norm_weight(quad) is four of the norm's weights, and norm_factor(squares) the scale for a row's sum of squares. #}
{% macro weights() %}
var<storage, read> norm: array<vec4<f32>>;

fn norm_weight(quad: u32) -> vec4<f32> { return norm[p.norm_base / 4u + quad]; }

fn norm_factor(squares: f32) -> f32 { return inverseSqrt(squares / f32(p.k) + bitcast<f32>(p.eps)); }
{% endmacro %}

{# workgroup_sum(thread, value) adds up all threads' values, in a fixed order. A kernel calls it once. #}
{% macro workgroup_sum(threads) %}
{% set sums = 32 if threads > 256 else 16 %}
var<workgroup> thread_values: array<f32, {{ threads }}>;
var<workgroup> partial_sums: array<f32, {{ sums }}>;

fn workgroup_sum(thread: u32, value: f32) -> f32 {
    thread_values[thread] = value;
    workgroupBarrier();
    if thread < {{ sums }}u {
        var sum = 0.0;
        for (var i = 0u; i < {{ threads }}u; i += {{ sums }}u) { sum += thread_values[i + thread]; }
        partial_sums[thread] = sum;
    }
    workgroupBarrier();
    var total = 0.0;
    for (var i = 0u; i < {{ sums }}u; i++) { total += partial_sums[i]; }
    return total;
}
{% endmacro %}
