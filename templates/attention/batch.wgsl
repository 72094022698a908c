{# Where a step's tokens and their keys are. A chunk is some consecutive tokens of one sequence.

   paged     `batch` holds a record for each token, one for each chunk, and the block tables (see model_ops/batch.py)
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

fn page_of(table: u32, position: u32) -> u32 {
    let entry = table + position / {{ kernel.page }}u;
    return batch[entry / 4u][entry % 4u];
}

fn slot_in(page: u32, position: u32) -> u32 { return page * {{ kernel.page }}u + position % {{ kernel.page }}u; }
{% else %}
fn token_at(token: u32) -> Chunk { return Chunk(token, 1u, token % p.length, token / p.length); }

fn chunk_at(i: u32) -> Chunk { return Chunk(i * p.length, p.length, 0u, i); }

fn page_of(table: u32, position: u32) -> u32 { return table; }

fn slot_in(page: u32, position: u32) -> u32 { return page * p.context + position; }
{% endif %}

// A load is waited for where it is first used, so a loop that must not wait takes these two steps a trip apart.
fn slot_of(table: u32, position: u32) -> u32 { return slot_in(page_of(table, position), position); }
