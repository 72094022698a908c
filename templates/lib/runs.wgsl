{# What the format templates are written with. #}

// 32 weights as bytes, 16 in `lo` and 16 in `hi`, with a scale and an offset for each 16.
// A weight is ((byte - the format's zero) * scale + offset) * gain.
struct Run { lo: vec4<u32>, hi: vec4<u32>, scale: vec2<f32>, offset: vec2<f32>, gain: f32 }

fn shifted(lo: vec4<u32>, hi: vec4<u32>, scale: vec2<f32>, offset: vec2<f32>) -> Run {
    return Run(lo, hi, scale, offset, 1.0);
}

fn scaled(lo: vec4<u32>, hi: vec4<u32>, scale: vec2<f32>) -> Run { return shifted(lo, hi, scale, vec2(0.0)); }

fn half(bits: u32) -> f32 { return unpack2x16float(bits).x; }

// Bit fields of a word: the first at bit `first`, the others `stride` apart.
fn fields2(word: u32, first: u32, stride: u32, mask: u32) -> vec2<u32> {
    return (vec2(word) >> vec2(first, first + stride)) & vec2(mask);
}

fn fields4(word: u32, first: u32, stride: u32, mask: u32) -> vec4<u32> {
    return (vec4(word) >> (first + stride * vec4(0u, 1u, 2u, 3u))) & vec4(mask);
}

fn low_nibbles(qs: vec4<u32>) -> vec4<u32> { return qs & vec4(0x0f0f0f0fu); }

fn high_nibbles(qs: vec4<u32>) -> vec4<u32> { return (qs >> vec4(4u)) & vec4(0x0f0f0f0fu); }

// A word with bit `source` moved to bit `place`. Both are constants, so this is one shift.
fn moved(word: u32, source: vec4<u32>, place: u32) -> vec4<u32> {
    let common_part = min(source, vec4(place));
    return (vec4(word) >> (source - common_part)) << (place - common_part);
}

// 16 bytes with one bit each at `place`, from bits `first` to `first + 3` of the word's bytes.
fn bit(word: u32, first: u32, place: u32) -> vec4<u32> {
    return moved(word, first + vec4(0u, 1u, 2u, 3u), place) & vec4(0x01010101u << place);
}

// 16 bytes with two bits each at `place`.
fn two_bits(word: u32, place: u32) -> vec4<u32> {
    return moved(word, vec4(0u, 2u, 4u, 6u), place) & vec4(0x03030303u << place);
}

// d * scale and dmin * minimum of a Q4_K or Q5_K run. The header is d, dmin and eight pairs of 6 bits;
// the last four pairs keep their top two bits above the first four.
fn k_factors(header: vec4<u32>, run: u32) -> vec2<f32> {
    let early = header.yz & vec2(0x3f3f3f3fu);
    let late = fields2(header.w, 0u, 4u, 0x0f0f0f0fu) | ((header.yz >> vec2(2u)) & vec2(0x30303030u));
    let codes = (select(early, late, (run & 4u) != 0u) >> vec2(8u * (run & 3u))) & vec2(255u);
    return unpack2x16float(header.x) * vec2<f32>(codes);
}

// Seven sign bits, with the eighth that makes their count even.
fn even_parity(signs: vec4<u32>) -> vec4<u32> { return signs | ((countOneBits(signs) & vec4(1u)) << vec4(7u)); }

// Negates the bytes whose bit is set. No codebook holds a zero, so nothing carries into the next byte.
fn negated(bytes: vec4<u32>, signs: vec2<u32>) -> vec4<u32> {
    let nibbles = (signs.xxyy >> vec4(0u, 4u, 0u, 4u)) & vec4(15u);
    let ones = (nibbles * 0x00204081u) & vec4(0x01010101u);
    return (bytes ^ (ones * 255u)) + ones;
}

fn with_signs(lo: vec4<u32>, hi: vec4<u32>, signs: vec4<u32>, scale: vec2<f32>) -> Run {
    return scaled(negated(lo, signs.xy), negated(hi, signs.zw), scale);
}

// Four IQ1 grid points g as 8g ± 1 + 9; `minus` is 1 for each point that takes the -1.
fn ternary_points(points: vec4<u32>, minus: vec4<u32>, scale: vec2<f32>) -> Run {
    let delta = (1u - minus) * 0x02020202u;
    let a = low_nibbles(points) * 8u + delta;
    let b = high_nibbles(points) * 8u + delta;
    return scaled(vec4(a.x, b.x, a.y, b.y), vec4(a.z, b.z, a.w, b.w), scale);
}

// Trit `power` of each byte. Even and odd bytes go apart, so that products have room.
fn trits(bytes: vec4<u32>, power: vec4<u32>) -> vec4<u32> {
    let factor = select((vec4(0x1b090301u) >> (8u * (power & vec4(3u)))) & vec4(255u), vec4(81u), power == vec4(4u));
    let mask = vec4(0x00ff00ffu);
    let even = (((bytes & mask) * factor) & mask) * 3u;
    let odd = ((((bytes >> vec4(8u)) & mask) * factor) & mask) * 3u;
    return ((even >> vec4(8u)) & mask) | (odd & ~mask);
}
