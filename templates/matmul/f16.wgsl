{# Moving values into f16's range and back. #}
fn power_of_two(exponent: i32) -> f32 { return bitcast<f32>((exponent + 127) << 23u); }

fn to_halves(a: vec4<f32>, b: vec4<f32>) -> vec4<u32> {
    return vec4(pack2x16float(a.xy), pack2x16float(a.zw), pack2x16float(b.xy), pack2x16float(b.zw));
}

// In two steps, because two rows' shifts together can exceed f32's exponent.
fn unshifted(sum: f32, shift: i32) -> f32 {
    return sum * power_of_two(-(shift >> 1u)) * power_of_two((shift >> 1u) - shift);
}
