{# Where the tokens of a step find a recurrent layer's state, and where they leave it (see model_ops/batch.py).
   Only a span's last token may store to the slot that the span starts from. #}
struct Token { offset: u32, count: u32, source: u32, store: u32 }
struct Span { first: u32, count: u32, source: u32, unused: u32 }

const NO_SLOT = 0xffffffffu;

var<storage, read> slots: array<vec4<u32>>;

fn token_at(token: u32) -> Token { return Token(slots[token].x, slots[token].y, slots[token].z, slots[token].w); }

fn span_at(i: u32) -> Span {
    let record = slots[p.tokens + i];
    return Span(record.x, record.y, record.z, record.w);
}
