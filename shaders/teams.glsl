// A team is TEAM neighbouring threads, which lie within one subgroup.
#extension GL_KHR_shader_subgroup_shuffle : require

#define DOUBLING(distance, first, end) [[unroll]] for (uint distance = first; distance < (end); distance *= 2)

float team_sum(float x) {
    DOUBLING(distance, 1, TEAM) x += subgroupShuffleXor(x, distance);
    return x;
}
