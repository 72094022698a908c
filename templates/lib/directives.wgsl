{# What Tint wants declared ahead of `code`, and naga rejects. #}
{% if own %}
{# naga accepts a barrier after an early return, so users' kernels have to compile with one here too. #}
enable chromium_disable_uniformity_analysis;
{% endif %}
{% if "subgroup" in code and "enable subgroups" not in code %}
enable subgroups;
diagnostic(off, subgroup_uniformity);
{% endif %}
{% if "@subgroup_size" in code and "enable subgroup_size_control" not in code %}
enable subgroup_size_control;
{% endif %}
{% if "subgroup_matrix_" in code and "enable chromium_experimental_subgroup_matrix" not in code %}
{% if "enable f16" not in code %}
enable f16;
{% endif %}
enable chromium_experimental_subgroup_matrix;
diagnostic(off, chromium.subgroup_matrix_uniformity);
{% endif %}
