// Reductions over the workgroup, for any subgroup size. Each may be used once in a shader.
#extension GL_KHR_shader_subgroup_arithmetic : require

shared float subgroup_sums[CEIL_DIV(THREADS, SUBGROUP)];
shared uint subgroup_maxima[CEIL_DIV(THREADS, SUBGROUP)];

float workgroup_sum(float x) {
    x = subgroupAdd(x);
    if (subgroupElect()) subgroup_sums[gl_SubgroupID] = x;
    barrier();
    float sum = 0;
    for (uint i = 0; i < gl_NumSubgroups; i++) sum += subgroup_sums[i];
    return sum;
}

uint workgroup_max(uint x) {
    x = subgroupMax(x);
    if (subgroupElect()) subgroup_maxima[gl_SubgroupID] = x;
    barrier();
    for (uint i = 0; i < gl_NumSubgroups; i++) x = max(x, subgroup_maxima[i]);
    return x;
}
