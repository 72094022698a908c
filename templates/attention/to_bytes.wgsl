{# Rounding for a Q8_0 cache. #}
const LARGEST_CACHED = 0x4afde040u;  // the bits of 127 * 65504

fn to_bytes(values: vec4<f32>, scale: f32) -> u32 {
    let steps = select(clamp(round(values / scale), vec4(-127.0), vec4(127.0)), vec4(0.0), scale == 0.0);
    let bytes = (vec4<u32>(steps + 128.0) & vec4(255u)) << vec4(0u, 8u, 16u, 24u);
    return bytes.x | bytes.y | bytes.z | bytes.w;
}
