// result = a * x + y. To rebuild the binary:
//   glslangValidator -V --target-env vulkan1.1 own_kernel_spirv.comp -o own_kernel_spirv.spv
#version 450
layout(local_size_x = 64) in;

layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) readonly buffer Y { float y[]; };
layout(binding = 2) buffer Result { float result[]; };
layout(binding = 3) uniform Parameters { uint count; float a; };

void main() {
    uint i = gl_GlobalInvocationID.x;
    if (i < count) {
        result[i] = a * x[i] + y[i];
    }
}
