{# One layer of a KV cache, in vectors of 4 floats or 8 halves. Keys are ordered (head, vector, position), so
   that neighbouring threads score neighbouring positions; the values follow, ordered (head, position, vector). #}
var<storage, {{ access }}> cache: array<vec4<u32>>;
var<storage, read> position: array<u32>;

fn key_place(head: u32, at: u32, vector: u32) -> u32 {
    return (head * {{ heads.vectors }}u + vector) * p.context + at;
}

fn value_place(head: u32, at: u32, vector: u32) -> u32 {
    return ((p.kv_heads + head) * p.context + at) * {{ heads.vectors }}u + vector;
}
