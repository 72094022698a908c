// TQ1_0: d * (trit - 1). A byte is a base-3 fraction of five trits, and multiplying it by 3^i brings trit i
// to the top. Runs 0 to 4 take a trit each from qa and qb; the other six halves come from qc, then qh.
let r = run & 7u;
let powers = select(vec2(2u * r - 10u, 2u * r - 9u), vec2(r), r < 5u);
let lo = trits(select(qc, qa, r < 5u), vec4(powers.x));
let last = r == 7u;
let hi = trits(select(select(qc, qb, r < 5u), vec4(qh), last), select(vec4(powers.y), vec4(0u, 1u, 2u, 3u), last));
return scaled(lo, hi, vec2(half(d)));
