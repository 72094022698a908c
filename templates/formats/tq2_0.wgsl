// TQ2_0: once regrouped, Q2_0 with a longer block.
{% include "formats/q2_0.wgsl" %}
