{# Appended to a shader, this compiles only if the shader's workgroup variables, of `types`, fit `limit` bytes. #}

struct cera_Variables {
{% for type in types %}
    variable{{ loop.index }}: {{ type }},
{% endfor %}
}
struct cera_Workgroup { @size({{ limit }}) variables: cera_Variables }
