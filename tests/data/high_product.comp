// The high word of a * b, by OpUMulExtended, which naga cannot read. To rebuild the binary:
//   glslangValidator -V --target-env vulkan1.1 high_product.comp -o high_product.spv
#version 450
layout(local_size_x = 1) in;

layout(binding = 0) readonly buffer A { uint a[]; };
layout(binding = 1) readonly buffer B { uint b[]; };
layout(binding = 2) buffer High { uint high[]; };

void main() {
    uint i = gl_GlobalInvocationID.x, low;
    umulExtended(a[i], b[i], high[i], low);
}
