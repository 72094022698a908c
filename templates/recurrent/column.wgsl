{# Finds a thread's head, its span of tokens, and its part of one column of that head's state.
   Needs: own_quads, columns_of_head (a constant's name), and slots.wgsl. #}
    let head = group / {{ kernel.groups_a_head }}u % p.heads;
    let span = span_at(group / {{ kernel.groups_a_head }}u / p.heads);
    if span.count == 0u { return; }
    let lane = thread % COLUMNS;
    let wanted_column = group % {{ kernel.groups_a_head }}u * COLUMNS + lane;
    let column = min(wanted_column, {{ columns_of_head }} - 1u);
    let first_quad = thread / COLUMNS * {{ own_quads | length }}u;
    let slot_size = p.heads * QUADS * {{ columns_of_head }};
    let place = (head * QUADS + first_quad) * {{ columns_of_head }} + column;
    let last = span.first + span.count - 1u;
