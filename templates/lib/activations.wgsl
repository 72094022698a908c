{# The activation functions. They stay finite for huge arguments, and let a NaN through. #}
fn sigmoid(x: f32) -> f32 {
    let decay = exp(-min(abs(x), 128.0));
    return select(1.0, decay, x < 0.0) / (1.0 + decay);
}

// On the bits, because a compiler may turn a comparison into `max`, which swallows NaN.
fn relu(x: f32) -> f32 { return select(x, 0.0, bitcast<u32>(x) - 0x80000000u <= 0x7f800000u); }

fn relu_squared(x: f32) -> f32 { return relu(x) * relu(x); }

fn silu(x: f32) -> f32 { return x * sigmoid(x); }

// 0.5 * (1 + tanh(t)) is sigmoid(2t).
fn gelu(x: f32) -> f32 {
    let t = clamp(x, -16.0, 16.0);
    return x * sigmoid(1.5957691216057308 * t * (1.0 + 0.044715 * t * t));
}

// gpt-oss multiplies oai_gate by oai_up. Their limit is applied on the bits, as in relu.
fn at_most_7(x: f32) -> f32 { return select(x, 7.0, bitcast<u32>(x) - 0x40e00000u <= 0x3ea00000u); }

fn oai_gate(x: f32) -> f32 { return at_most_7(x) * sigmoid(1.702 * at_most_7(x)); }

fn oai_up(x: f32) -> f32 { return 1.0 - at_most_7(-at_most_7(x)); }
