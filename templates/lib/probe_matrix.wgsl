{# Writes 1 for each of 64 threads if the matrix units multiply as their shape says, with the operands in shared
   memory as the kernels lay them out. The values are small integers, so the sums are exact. Parameters: units. #}
{% set packed = {"f32": 1, "f16": 8, "i8": 16}[units.dtype] %}
{% set threads, pitch = [units.size, 64] | max, -(-units.k // packed) %}
alias Left = subgroup_matrix_left<{{ units.dtype }}, {{ units.k }}, {{ units.m }}>;
alias Right = subgroup_matrix_right<{{ units.dtype }}, {{ units.n }}, {{ units.k }}>;
alias Sums = subgroup_matrix_result<{{ units.sums }}, {{ units.n }}, {{ units.m }}>;

var<storage, read_write> out: array<u32>;
// The left operand's rows, and then the right one's columns.
var<workgroup> operands: array<{{ "vec4<u32>" if packed > 1 else "f32" }}, {{ (units.m + units.n) * pitch }}>;
var<workgroup> sums: array<{{ units.sums }}, {{ units.m * units.n }}>;

fn operand(row: u32, k: u32) -> f32 { return f32((5u * row + 3u * k + row * k) % 37u) - 18.0; }

fn word(row: u32, k: u32) -> u32 {
    let values = vec4(operand(row, k), operand(row, k + 1u), operand(row, k + 2u), operand(row, k + 3u));
    return {{ "pack4xI8(vec4<i32>(values))" if units.dtype == "i8" else "pack2x16float(values.xy)" }};
}

@compute @workgroup_size({{ threads }})
fn main(@builtin(local_invocation_index) thread: u32, @builtin(subgroup_size) size: u32) {
    for (var i = thread; i < {{ (units.m + units.n) * pitch }}u; i += {{ threads }}u) {
        let row = i / {{ pitch }}u;
{% if packed > 1 %}
        let k = i % {{ pitch }}u * {{ packed }}u;
        operands[i] = vec4({% for j in range(0, packed, packed // 4) %}word(row, k + {{ j }}u), {% endfor %});
{% else %}
        operands[i] = operand(row, i % {{ pitch }}u);
{% endif %}
    }
    workgroupBarrier();
    let left = subgroupMatrixLoad<Left, row_major>(&operands, 0u, {{ pitch }}u);
    let right = subgroupMatrixLoad<Right, col_major>(&operands, {{ units.m * pitch }}u, {{ pitch }}u);
    subgroupMatrixStore<row_major>(&sums, 0u, subgroupMatrixMultiplyAccumulate(left, right, Sums()), {{ units.n }}u);
    workgroupBarrier();
    var passes = size <= {{ units.size }}u;
    for (var i = thread % 64u; i < {{ units.m * units.n }}u; i += 64u) {
        var expected = 0.0;
        for (var k = 0u; k < {{ units.k }}u; k++) {
            expected += operand(i / {{ units.n }}u, k) * operand({{ units.m }}u + i % {{ units.n }}u, k);
        }
        passes = passes && f32(sums[i]) == expected;
    }
    if thread < 64u { out[thread] = u32(passes); }
}
