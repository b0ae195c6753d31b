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

uint segment, first_tile, expert, first_place, token_count, input_rows[TOKEN_LOADS];
float half_gains[2];
Group groups[WEIGHT_LOADS];
uvec4 inputs[TOKEN_LOADS];

// Which matrix, and which of its tiles, the workgroup's row belongs to.
uint matrix_of(uint row) { return GATED ? row / TILE_ROWS % 2 : segment; }
uint tile_of(uint row) { return first_tile + row / (GATED ? 2 * TILE_ROWS : TILE_ROWS); }

// The workgroup's token number `i`. Past its last, that one is repeated.
uint token_at(uint i) {
    uint place = first_place + min(i, token_count - 1);
    return EXPERTS != 0 ? Words(args.sorted).at[ORDER_AT / 4 + place] : place;
}

float half_gain_of(uint matrix) {
    uvec2 address = OF_SEGMENT(matrix, args.weights);
    return Floats(address - uvec2(4, address.x < 4)).at[0];
}

void fetch_group(uint family, uint load, uint row, uint index) {
    uint last_tile = (width_of(segment) - 1) / TILE_ROWS;
    Address tile = tile_of_expert(family, matrix_of(row), expert, min(tile_of(row), last_tile));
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
        uint vector = step * DEPTH / 8 + (load * THREADS + gl_LocalInvocationIndex) % (DEPTH / 8);
        inputs[load] = Words4(args.operand).at[FACTOR_BYTES / 16 + input_rows[load] * ROW_VECTORS + vector];
    }
}

// Weights 0 and 2 of a quad, then 1 and 3. A code in the low bits of the half 1024 is that half plus the code.
uvec2 quad_halves(uint family, Group group, uint quad, float gain) {
    if (has(family, PI_FLOAT)) {
        vec4 weights = quad_weights(family, group, quad) * gain;
        return uvec2(packHalf2x16(weights.xz), packHalf2x16(weights.yw));
    }
    f16vec4 scales = f16vec4(group_scales(family, group) * gain);
    uint codes = quad_codes(family, group, quad);
    uvec2 halves;
    UNROLLED(i, 2) {
        f16vec2 centred = unpackFloat2x16(codes >> 8 * i & 0x00FF00FF | 0x64006400) - float16_t(1024 + PI_ZERO_CODE(family));
        halves[i] = packFloat2x16(fma(centred, f16vec2(scales[quad / 4]), f16vec2(-scales[2 + quad / 4])));
    }
    return halves;
}

void stage_group(uint family, Group group, uint at, float gain) {
    UNROLLED(i, 4) staged[at + i] = uvec4(quad_halves(family, group, 2 * i, gain), quad_halves(family, group, 2 * i + 1, gain));
}

void stage() {
    UNROLLED(load, WEIGHT_LOADS) {
        uint item = load * THREADS + gl_LocalInvocationIndex, row = item % BLOCK_ROWS, matrix = matrix_of(row);
#define STAGE_GROUP(family) stage_group(family, groups[load], row * STRIDE + item / BLOCK_ROWS * 4, GATED && matrix == 1 ? half_gains[1] : half_gains[0])
        if (item < BLOCK_ROWS * STEP_GROUPS) { WITH_FAMILY(matrix, STAGE_GROUP) }
    }
    UNROLLED(load, TOKEN_LOADS) {
        uint item = load * THREADS + gl_LocalInvocationIndex;
        if (item < TOKENS * DEPTH / 8) staged[TOKEN_BASE + item / (DEPTH / 8) * STRIDE + item % (DEPTH / 8)] = inputs[load];
    }
}

float staged_sum(uint base, uint index) { return uintBitsToFloat(staged[base + index / 4][index % 4]); }

// Finishes the MATRIX_M tokens by PART_ROWS rows of sums that the subgroup has put at `base`.
void finish_part(uint base, uint part_token, uint part_row) {
    const uint RESULTS = GATED ? PART_ROWS / 2 : PART_ROWS;
    for (uint i = gl_SubgroupInvocationID; i < MATRIX_M * RESULTS; i += SUBGROUP) {
        uint r = GATED ? i % RESULTS / TILE_ROWS * 2 * TILE_ROWS + i % TILE_ROWS : i % RESULTS, at = i / RESULTS * PART_ROWS + r;
        uint row = tile_of(part_row + r) * TILE_ROWS + (part_row + r) % TILE_ROWS;
        if (part_token + i / RESULTS >= token_count || row >= width_of(segment)) continue;
        uint token = token_at(part_token + i / RESULTS);
        float factor = Floats(args.operand).at[token / SHARING];
        float sum = staged_sum(base, at) / half_gains[0] * factor;
        float up_sum = GATED ? staged_sum(base, at + TILE_ROWS) / half_gains[1] * factor : 0;
        store_result(segment, token, row, sum, up_sum, load_extras(segment, expert, token, row));
    }
}

void main() {
    const uint OUTPUT_ROWS = GATED ? BLOCK_ROWS / 2 : BLOCK_ROWS;
    uint block = gl_WorkGroupID.y;
    segment = find_segment(block, OUTPUT_ROWS);
    first_tile = block * OUTPUT_ROWS / TILE_ROWS;
    uvec3 share = EXPERTS != 0 ? Words4(args.sorted).at[gl_WorkGroupID.x].xyz
                               : uvec3(0, gl_WorkGroupID.x * TOKENS, min(args.count - gl_WorkGroupID.x * TOKENS, TOKENS));
    expert = share.x, first_place = share.y, token_count = share.z;
    if (token_count == 0) return;
    UNROLLED(load, TOKEN_LOADS) input_rows[load] = token_at((load * THREADS + gl_LocalInvocationIndex) / (DEPTH / 8)) / SHARING;
    UNROLLED(i, 2) half_gains[i] = half_gain_of(GATED ? i : segment);
    load_tables();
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
        finish_part(base, part_token + l * MATRIX_M, part_row);
        barrier();
    }
}
