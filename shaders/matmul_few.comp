#version 460
// A tile of rows times a few dozen tokens on the matrix units, laid out like the mat-vec: thread (slice, row) reads one
// slice of the columns for one row. Each subgroup turns its own rows into halves in its own patch of shared memory, and
// takes the tokens straight from the operand, so no subgroup waits for another until the slices are added up.
#include "common.glsl"
#include "products.glsl"

const uint SLICES = THREADS / TILE_ROWS, MATRIX_SLICES = GATED ? SLICES / 2 : SLICES;
const uint STRIDE = PI_GROUP / 8 + 1, PATCH = TILE_ROWS * STRIDE; // in vectors; the extra one spreads rows over the banks
const uint LEFTS = TOKENS / MATRIX_M, RIGHTS = SUBGROUP / MATRIX_N, TILE_QUADS = TILE_ROWS / 4;

shared uvec4 patches[SLICES * PATCH];

const uint STEPS = PI_GROUP / MATRIX_K;

LeftMatrix lefts[STEPS][LEFTS];
SumMatrix sums[LEFTS][RIGHTS];
uint thread;

void fetch_tokens(uint index) {
    UNROLLED(k, STEPS) UNROLLED(l, LEFTS) {
        uint at = halves_at(WORKGROUP.x * TOKENS + l * MATRIX_M, min(index, GROUPS - 1) * 4 + k * MATRIX_K / 8);
        coopMatLoad(lefts[k][l], Words4(args.operand).at, at, 2, BY_ROWS);
    }
}

Group fetch_group(uint family, Address tile, uint index) {
    index = min(index, GROUPS - 1);
    return load_group(family, tile, index / UNIT_GROUPS, index % UNIT_GROUPS, thread % TILE_ROWS);
}

void multiply_patch() {
    UNROLLED(k, STEPS) UNROLLED(r, RIGHTS) {
        RightMatrix right;
        coopMatLoad(right, patches, (gl_SubgroupID * SUBGROUP + r * MATRIX_N) * STRIDE + k * MATRIX_K / 8, STRIDE, BY_COLUMNS);
        UNROLLED(l, LEFTS) sums[l][r] = coopMatMulAdd(lefts[k][l], right, sums[l][r]);
    }
}

// Two groups are always on their way. All subgroups take the same number of turns, because some drivers treat a
// subgroup's barrier as the workgroup's.
void sum_slice(uint family, Address tile, float gain) {
    const uint TURNS = CEIL_DIV(GROUPS, MATRIX_SLICES);
    uint first = thread / TILE_ROWS % MATRIX_SLICES * TURNS;
    Group next = fetch_group(family, tile, first), after_next = fetch_group(family, tile, first + 1);
    [[dont_unroll]] for (uint index = first; index < first + TURNS; index++) {
        fetch_tokens(index);
        UNROLLED(i, 4) patches[thread * STRIDE + i] = octet_halves(family, next, i, gain);
        next = after_next;
        after_next = fetch_group(family, tile, index + 2);
        subgroupBarrier();
        if (index < GROUPS) multiply_patch();
        subgroupBarrier();
    }
}

vec4 add_slices(uint first, uint item) {
    vec4 total = vec4(0);
    UNROLLED(s, MATRIX_SLICES) total += uintBitsToFloat(patches[(first + s) * PATCH + item]);
    return total;
}

void main() {
    thread = gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID;
    uint tile = WORKGROUP.y, segment = find_segment(tile, TILE_ROWS), slice = thread / TILE_ROWS;
    uint matrix = GATED ? slice / MATRIX_SLICES : segment;
    vec2 gains = vec2(half_gain_of(segment), half_gain_of(GATED ? 1 : segment));
    load_tables();
    UNROLLED(l, LEFTS) UNROLLED(r, RIGHTS) sums[l][r] = SumMatrix(0);
#define SUM_SLICE(family) sum_slice(family, tile_of_expert(family, matrix, 0, tile), matrix == segment ? gains.x : gains.y)
    WITH_FAMILY(matrix, SUM_SLICE)

    UNROLLED(l, LEFTS) {
        barrier();
        uint own_columns = gl_SubgroupID * SUBGROUP % TILE_ROWS / 4;
        UNROLLED(r, RIGHTS) coopMatStore(sums[l][r], patches, slice * PATCH + own_columns + r * MATRIX_N / 4, TILE_QUADS, BY_ROWS);
        barrier();
        uint token = WORKGROUP.x * TOKENS + l * MATRIX_M + thread / TILE_QUADS, row = tile * TILE_ROWS + thread % TILE_QUADS * 4;
        if (thread < MATRIX_M * TILE_QUADS && token < args.count && row < width_of(segment))
            store_quad(segment, 0, token, row, add_slices(0, thread), GATED ? add_slices(MATRIX_SLICES, thread) : vec4(0), 1 / gains);
    }
}
