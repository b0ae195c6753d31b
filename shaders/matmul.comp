#version 460
// BLOCK_ROWS rows times TOKENS tokens on the matrix units. DEPTH columns of both sides pass through shared memory as
// halves, while the next ones are on their way into registers. When gated, tiles of gate and up rows alternate.
#include "common.glsl"
#include "products.glsl"

#define SORTED args.next.operand

const uint STRIDE = DEPTH / 8 + 1; // in vectors of 8 halves; the extra one spreads rows over the banks
const uint TOKEN_BASE = BLOCK_ROWS * STRIDE;
const uint STEP_GROUPS = DEPTH / PI_GROUP;
const uint WEIGHT_LOADS = CEIL_DIV(BLOCK_ROWS * STEP_GROUPS, THREADS);
const uint TOKEN_LOADS = CEIL_DIV(TOKENS * DEPTH / 8, THREADS);
const uint LEFTS = PART_TOKENS / MATRIX_M, RIGHTS = PART_ROWS / MATRIX_N;
const uint UNROLLED_STEPS = MATRIX_K < 16 ? 1 : DEPTH / MATRIX_K; // many small products take long to compile
const uint RESULT_STRIDE = PART_ROWS / 4 + 1;
const uint RESULT_VECTORS = MATRIX_M * RESULT_STRIDE; // that a subgroup passes through shared memory at a time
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
    return EXPERTS != 0 ? Words(SORTED).at[ORDER_AT / 4 + place] : place;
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
        inputs[load] = Words4(args.operand).at[halves_at(input_rows[load], vector)];
    }
}

void stage_group(uint family, Group group, uint at, float gain) {
    UNROLLED(i, 4) staged[at + i] = octet_halves(family, group, i, gain);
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

// Finishes the MATRIX_M tokens by PART_ROWS rows of sums that the subgroup has put at `base`.
void finish_part(uint base, uint part_token, uint part_row) {
    const uint QUADS = (GATED ? PART_ROWS / 2 : PART_ROWS) / 4, TILE_QUADS = TILE_ROWS / 4;
    UNROLLED(pass, CEIL_DIV(MATRIX_M * QUADS, SUBGROUP)) {
        uint item = pass * SUBGROUP + gl_SubgroupInvocationID, t = item / QUADS, quad = item % QUADS;
        if (GATED) quad += quad / TILE_QUADS * TILE_QUADS;
        uint row = tile_of(part_row + 4 * quad) * TILE_ROWS + 4 * quad % TILE_ROWS, at = base + t * RESULT_STRIDE + quad;
        if (t >= MATRIX_M || part_token + t >= token_count || row >= width_of(segment)) continue;
        vec4 sums = uintBitsToFloat(staged[at]), up_sums = GATED ? uintBitsToFloat(staged[at + TILE_QUADS]) : sums;
        store_quad(segment, expert, token_at(part_token + t), row, sums, up_sums, 1 / vec2(half_gains[0], half_gains[1]));
    }
}

void main() {
    const uint OUTPUT_ROWS = GATED ? BLOCK_ROWS / 2 : BLOCK_ROWS;
    uint block = WORKGROUP.y;
    segment = find_segment(block, OUTPUT_ROWS);
    first_tile = block * OUTPUT_ROWS / TILE_ROWS;
    uvec3 share = EXPERTS != 0 ? Words4(SORTED).at[WORKGROUP.x].xyz
                               : uvec3(0, WORKGROUP.x * TOKENS, min(args.count - WORKGROUP.x * TOKENS, TOKENS));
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
    [[dont_unroll]] for (uint l = 0; l < LEFTS; l++) {
        // Drivers won't unroll this loop, and indexed by `l` the sums would fall out of registers.
        UNROLLED(i, LEFTS) if (i == l) UNROLLED(r, RIGHTS) coopMatStore(sums[i][r], staged, base + r * MATRIX_N / 4, RESULT_STRIDE, BY_ROWS);
        subgroupBarrier();
        finish_part(base, part_token + l * MATRIX_M, part_row);
        subgroupBarrier();
    }
}
