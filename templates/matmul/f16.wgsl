{# Moving values into f16's range and back. #}
fn power_of_two(exponent: i32) -> f32 { return bitcast<f32>((exponent + 127) << 23u); }

// Each four go in the order 0, 2, 1, 3, in which a word's bytes are cheapest to convert. Both operands do, so
// their sums are the same.
fn to_f16(a: vec4<f32>, b: vec4<f32>) -> vec4<u32> {
    return vec4(pack2x16float(a.xz), pack2x16float(a.yw), pack2x16float(b.xz), pack2x16float(b.yw));
}

// In two steps, because two rows' shifts together can exceed f32's exponent.
fn unshifted(sum: f32, shift: i32) -> f32 {
    return sum * power_of_two(-(shift >> 1u)) * power_of_two((shift >> 1u) - shift);
}
