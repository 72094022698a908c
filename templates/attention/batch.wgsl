{# Where a step's tokens and their keys are. A chunk is some consecutive tokens of one sequence.

   paged     `batch` holds a record for each token, one for each chunk, and the block tables (see nn/batch.py)
   running   one sequence, whose slots are its positions, and whose new tokens start at position[0]
   dense     sequences of p.length tokens and p.context keys each

   Needs: layout. #}
struct Chunk { first: u32, count: u32, position: u32, table: u32 }

{% if layout == "paged" %}
var<storage, read> batch: array<vec4<u32>>;

// Tokens that only pad the step have no block table, and a count of 0.
fn token_at(token: u32) -> Chunk {
    let record = batch[token];
    return Chunk(token, u32(record.y != 0u), record.x, record.y);
}

fn chunk_at(i: u32) -> Chunk {
    let record = batch[p.tokens + i];
    return Chunk(record.x, record.y, record.z, record.w);
}

fn slot_of(table: u32, position: u32) -> u32 {
    let entry = table + position / {{ kernel.page }}u;
    return batch[entry / 4u][entry % 4u] * {{ kernel.page }}u + position % {{ kernel.page }}u;
}
{% else %}
{% if layout == "running" %}
var<storage, read> position: array<u32>;

fn first_position() -> u32 { return min(position[0], p.context - p.length); }
{% else %}
fn first_position() -> u32 { return 0u; }
{% endif %}

fn token_at(token: u32) -> Chunk { return Chunk(token, 1u, first_position() + token % p.length, token / p.length); }

fn chunk_at(i: u32) -> Chunk { return Chunk(i * p.length, p.length, first_position(), i); }

fn slot_of(table: u32, key: u32) -> u32 { return table * p.context + key; }
{% endif %}
