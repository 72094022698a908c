{# The matmul of many tiny dense matrices, which would leave a tile empty. A thread an output, across the batch.
   Parameters: form. #}
{% extends "matmul/frame.wgsl" %}

{% block main %}
    let i = group * {{ kernel.threads }}u + thread;
    if i >= p.count { return; }
    let n = i % p.n;
    let m = i / p.n % p.m;
    let batch = i / p.n / p.m;
    let row = x_row(x_start(batch), m);
{% for w in form.named_weights %}
    let {{ w }}_row0 = {{ w }}_row({{ w }}_start(batch), n);
    var {{ w }}_sum = 0.0;
{% endfor %}
    for (var quad = 0u; 4u * quad < p.k; quad++) {
        let values = x_floats(x_fetch(row, quad));
{% for w in form.named_weights %}
        {{ w }}_sum += dot(values, {{ w }}_floats({{ w }}_fetch({{ w }}_row0, quad)));
{% endfor %}
    }
    finish(output_starts(batch), m, n, {{ "vec2(w_sum, up_sum)" if form.epilogue.gated else "w_sum" }});
{% endblock %}
