{# The frame of every built-in kernel. `group` numbers the workgroups of a grid that the host has folded
   into three axes, and `thread` the threads of a workgroup.

   Rendering numbers the storage variables in order, and declares the uniform `p` with a u32 for each
   member that the kernel reads. #}
{% block declarations %}{% endblock %}

@compute @workgroup_size({{ kernel.threads }})
fn main(
    @builtin(workgroup_id) group_id: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
{% block builtins %}{% endblock %}
) {
    let group = group_id.x + p.grid_x * (group_id.y + p.grid_y * group_id.z);
    if group >= p.groups { return; }
{% block main %}{% endblock %}
}
