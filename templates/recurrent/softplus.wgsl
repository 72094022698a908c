{# Needs: lib/activations.wgsl. #}
// A GPU's `log` has few correct digits near 1, where slow heads need them.
fn softplus(x: f32) -> f32 {
    let e = exp(-min(abs(x), 128.0));
    return relu(x) + select(log(1.0 + e), e * (1.0 - e * (0.5 - e * (1.0 / 3.0 - e / 4.0))), e < 0.03);
}
