{# norms[row] = the Euclidean norm of a row of w, in any format. A thread a row. Constants: threads. #}
{% from "lib/readers.wgsl" import readers %}
{{ readers(threads, w=dtypes[0]) }}
var<storage, read_write> norms: array<f32>;

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    start_readers(thread);
    if id.x >= p.w_rows { return; }
    var sum = 0.0;
    for (var run = 0u; 32u * run < p.w_columns; run++) {
        let values = w_run(id.x, run);
{% for i in range(8) %}
        sum += dot(values[{{ i }}], values[{{ i }}]);
{% endfor %}
    }
    norms[id.x] = sqrt(sum);
}
