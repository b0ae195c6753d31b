#version 460
// BLOCK_ROWS rows times TOKENS tokens on the matrix units. DEPTH columns of both sides pass through shared memory as
// halves, while the next ones are on their way into registers. When gated, tiles of gate and up rows alternate.
#include "common.glsl"
#include "matrices.glsl"
#include "linear.glsl"

const uint STRIDE = DEPTH / 8 + 1; // in vectors of 8 halves; the extra one spreads rows over the banks
const uint TOKEN_BASE = BLOCK_ROWS * STRIDE;
const uint STEP_GROUPS = DEPTH / PI_GROUP;
const uint WEIGHT_LOADS = CEIL_DIV(BLOCK_ROWS * STEP_GROUPS, THREADS);
const uint TOKEN_LOADS = CEIL_DIV(TOKENS * DEPTH / 8, THREADS);
const uint ROW_VECTORS = UNITS * UNIT_GROUPS * PI_GROUP / 8;
const uint LEFTS = PART_TOKENS / MATRIX_M, RIGHTS = PART_ROWS / MATRIX_N;
const uint UNROLLED_STEPS = MATRIX_K < 16 ? 1 : DEPTH / MATRIX_K; // many small products take long to compile
const uint RESULT_VECTORS = MATRIX_M * PART_ROWS / 4; // that a subgroup passes through shared memory at a time
const uint OPERAND_VECTORS = (BLOCK_ROWS + TOKENS) * STRIDE, ALL_RESULT_VECTORS = THREADS / SUBGROUP * RESULT_VECTORS;

shared uvec4 staged[OPERAND_VECTORS > ALL_RESULT_VECTORS ? OPERAND_VECTORS : ALL_RESULT_VECTORS];

uint segment, first_tile, first_token;
Group groups[WEIGHT_LOADS];
uvec4 inputs[TOKEN_LOADS];

// Which matrix, and which of its tiles, the workgroup's row belongs to.
uint matrix_of(uint row) { return GATED ? row / TILE_ROWS % 2 : segment; }
uint tile_of(uint row) { return first_tile + row / (GATED ? 2 * TILE_ROWS : TILE_ROWS); }

void fetch_group(uint family, uint load, uint row, uint index) {
    uint last_tile = (width_of(segment) - 1) / TILE_ROWS;
    Address tile = find_tile(family, OF_SEGMENT(matrix_of(row), args.weights), min(tile_of(row), last_tile));
    index = min(index, GROUPS - 1); // past the end, any weights do: the inputs there are zero
    groups[load] = load_group(family, tile, index / UNIT_GROUPS, index % UNIT_GROUPS, row % TILE_ROWS);
}

void fetch(uint step) {
    UNROLLED(load, WEIGHT_LOADS) {
        uint item = load * THREADS + gl_LocalInvocationIndex, row = item % BLOCK_ROWS;
#define FETCH_GROUP(family) fetch_group(family, load, row, step * STEP_GROUPS + item / BLOCK_ROWS)
        if (item < BLOCK_ROWS * STEP_GROUPS) { WITH_FAMILY(matrix_of(row), FETCH_GROUP) }
    }
    UNROLLED(load, TOKEN_LOADS) {
        uint item = load * THREADS + gl_LocalInvocationIndex, token = min(first_token + item / (DEPTH / 8), args.count - 1);
        inputs[load] = Words4(args.operand).at[FACTOR_BYTES / 16 + token * ROW_VECTORS + step * DEPTH / 8 + item % (DEPTH / 8)];
    }
}

// Weights 0 and 2 of a quad, then 1 and 3. A code in the low bits of the half 1024 is that half plus the code.
uvec2 quad_halves(uint family, Group group, uint quad, float gain) {
    if (has(family, PI_FLOAT)) {
        vec4 weights = quad_weights(family, group, quad) * gain;
        return uvec2(packHalf2x16(weights.xz), packHalf2x16(weights.yw));
    }
    f16vec3 scales = f16vec3(group_scales(family, group) * gain);
    uint codes = quad_codes(family, group, quad);
    uvec2 halves;
    UNROLLED(i, 2) {
        f16vec2 centred = unpackFloat2x16(codes >> 8 * i & 0x00FF00FF | 0x64006400) - float16_t(1024 + zero_code(family));
        halves[i] = packFloat2x16(fma(centred, f16vec2(scales[quad / 4]), -scales.zz));
    }
    return halves;
}

void stage_group(uint family, Group group, uint at, float gain) {
    UNROLLED(i, 4) staged[at + i] = uvec4(quad_halves(family, group, 2 * i, gain), quad_halves(family, group, 2 * i + 1, gain));
}

void stage() {
    UNROLLED(load, WEIGHT_LOADS) {
        uint item = load * THREADS + gl_LocalInvocationIndex, row = item % BLOCK_ROWS, matrix = matrix_of(row);
#define STAGE_GROUP(family) stage_group(family, groups[load], row * STRIDE + item / BLOCK_ROWS * 4, OF_SEGMENT(matrix, args.half_gains))
        if (item < BLOCK_ROWS * STEP_GROUPS) { WITH_FAMILY(matrix, STAGE_GROUP) }
    }
    UNROLLED(load, TOKEN_LOADS) {
        uint item = load * THREADS + gl_LocalInvocationIndex;
        if (item < TOKENS * DEPTH / 8) staged[TOKEN_BASE + item / (DEPTH / 8) * STRIDE + item % (DEPTH / 8)] = inputs[load];
    }
}

float staged_sum(uint base, uint index) { return uintBitsToFloat(staged[base + index / 4][index % 4]); }

// Finishes the MATRIX_M tokens by PART_ROWS rows of sums that the subgroup has put at `base`.
void finish(uint base, uint part_token, uint part_row) {
    const uint RESULTS = GATED ? PART_ROWS / 2 : PART_ROWS;
    for (uint i = gl_SubgroupInvocationID; i < MATRIX_M * RESULTS; i += SUBGROUP) {
        uint r = GATED ? i % RESULTS / TILE_ROWS * 2 * TILE_ROWS + i % TILE_ROWS : i % RESULTS, at = i / RESULTS * PART_ROWS + r;
        uint token = first_token + part_token + i / RESULTS, row = tile_of(part_row + r) * TILE_ROWS + (part_row + r) % TILE_ROWS;
        if (token >= args.count || row >= width_of(segment)) continue;
        float factor = Floats(args.operand).at[token];
        float sum = staged_sum(base, at) / OF_SEGMENT(segment, args.half_gains) * factor;
        float up_sum = GATED ? staged_sum(base, at + TILE_ROWS) / args.half_gains[1] * factor : 0;
        store_result(segment, token, row, sum, up_sum, load_extras(segment, token, row));
    }
}

void main() {
    const uint OUTPUT_ROWS = GATED ? BLOCK_ROWS / 2 : BLOCK_ROWS;
    uint block = gl_WorkGroupID.y;
    segment = find_segment(block, OUTPUT_ROWS);
    first_tile = block * OUTPUT_ROWS / TILE_ROWS;
    first_token = gl_WorkGroupID.x * TOKENS;
    uint part_row = gl_SubgroupID % (BLOCK_ROWS / PART_ROWS) * PART_ROWS;
    uint part_token = gl_SubgroupID / (BLOCK_ROWS / PART_ROWS) * PART_TOKENS;

    SumMatrix sums[LEFTS][RIGHTS];
    UNROLLED(l, LEFTS) UNROLLED(r, RIGHTS) sums[l][r] = SumMatrix(0);
    const uint STEPS = CEIL_DIV(COLUMNS, DEPTH);
    fetch(0);
    [[dont_unroll]] for (uint step = 0; step < STEPS; step++) {
        stage();
        barrier();
        fetch(min(step + 1, STEPS - 1));
        [[dont_unroll]] for (uint run = 0; run < DEPTH / MATRIX_K; run += UNROLLED_STEPS) UNROLLED(i, UNROLLED_STEPS) {
            uint k = run + i;
            LeftMatrix lefts[LEFTS];
            UNROLLED(l, LEFTS)
                coopMatLoad(lefts[l], staged, TOKEN_BASE + (part_token + l * MATRIX_M) * STRIDE + k * MATRIX_K / 8, STRIDE, BY_ROWS);
            UNROLLED(r, RIGHTS) {
                RightMatrix right;
                coopMatLoad(right, staged, (part_row + r * MATRIX_N) * STRIDE + k * MATRIX_K / 8, STRIDE, BY_COLUMNS);
                UNROLLED(l, LEFTS) sums[l][r] = coopMatMulAdd(lefts[l], right, sums[l][r]);
            }
        }
        barrier();
    }

    uint base = gl_SubgroupID * RESULT_VECTORS;
    UNROLLED(l, LEFTS) {
        UNROLLED(r, RIGHTS) coopMatStore(sums[l][r], staged, base + r * MATRIX_N / 4, PART_ROWS / 4, BY_ROWS);
        barrier();
        finish(base, part_token + l * MATRIX_M, part_row);
        barrier();
    }
}
