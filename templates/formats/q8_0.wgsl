// Q8_0: d * signed byte.
return scaled(lo, hi, vec2(half(d)));
