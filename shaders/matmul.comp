#version 460
// TOKENS tokens times PART_ROWS rows for each subgroup, on the matrix units. The tokens pass through shared memory,
// DEPTH columns at a time. A thread unpacks one group of each unit in a few rows; with QUARTETS these are the very
// elements that it holds of a matrix, so the weights never leave its registers. When gated, half of a subgroup's rows
// are the up matrix's. Workgroups along z each take a slice of the columns, and the last to finish adds the slices up.
#include "common.glsl"
#include "matrices.glsl"
#include "linear.glsl"

#define SORTED args.next.operand
#define SLICE_SUMS args.next.gains
layout(buffer_reference, buffer_reference_align = 16) queuefamilycoherent buffer SliceSums {
    uint arrivals[SLICE_SUMS_AT / 4];
    vec4 at[];
};

const uint LEFTS = TOKENS / MATRIX_M, RIGHTS = PART_ROWS / MATRIX_N;
const uint RESULT_ROWS = GATED ? PART_ROWS / 2 : PART_ROWS;
const uint HELD = PART_ROWS * UNIT_GROUPS / SUBGROUP; // rows that a thread unpacks
const uint PATCH_STRIDE = 12; // words: a quad of each group in a unit, and a vector that spreads rows over the banks
const uint STEP_QUADS = DEPTH / 16, UNIT_STEPS = 8 / STEP_QUADS;
const uint STEP_VECTORS = DEPTH / 8, STRIDE = STEP_VECTORS + 1; // the extra vector spreads tokens over the banks
const uint TOKEN_LOADS = CEIL_DIV(TOKENS * STEP_VECTORS, THREADS);
const uint ROUND_LEFTS = LEFTS > 1 ? 2 : 1, RESULT_STRIDE = PART_ROWS / 4 + 1;
const uint ROUND_VECTORS = ROUND_LEFTS * MATRIX_M * RESULT_STRIDE; // of sums, that a subgroup finishes at a time
const uint TOKEN_VECTORS = 2 * TOKENS * STRIDE, RESULT_VECTORS = SUBGROUPS * ROUND_VECTORS;
const bool WHOLE_QUADS = (WIDTH_0 | WIDTH_1 | WIDTH_2) % 4 == 0;

shared uvec4 staged[TOKEN_VECTORS > RESULT_VECTORS ? TOKEN_VECTORS : RESULT_VECTORS];
shared uint patches[QUARTETS != 0 ? 1 : SUBGROUPS * PART_ROWS * PATCH_STRIDE];
shared uint slots[TOKENS], arrival;
shared float factors[TOKENS];

uint thread, segment, first_row, own_row, end_unit, expert, first_place, token_count, input_at[TOKEN_LOADS];
vec2 half_gains;
uvec2 bases; // the halves 1024 and 64
Address tiles[HELD];
uvec4 inputs[TOKEN_LOADS];
Group groups[HELD], next_groups[HELD];
f16vec4 scales[HELD];
RightMatrix rights[RIGHTS];
SumMatrix sums[LEFTS][RIGHTS];

// The workgroup's token number `i`. Past its last, that one is repeated.
uint slot_at(const uint i) {
    uint place = first_place + min(i, token_count - 1);
    return EXPERTS != 0 ? Words(SORTED).at[ORDER_AT / 4 + place] : place;
}

// Without experts, the operand has room for whole blocks of tokens, and what lies past the last goes unused.
void fetch_tokens(uint step) {
    UNROLLED(load, TOKEN_LOADS) {
        Words4 vectors = Words4(advance(args.operand, input_at[EXPERTS != 0 ? load : 0] + step * STEP_VECTORS, 16));
        inputs[load] = vectors.at[EXPERTS != 0 ? 0 : load * THREADS / STEP_VECTORS * UNITS * 16];
    }
}

void stage_tokens(uint step) {
    uint first = (step % 2 * TOKENS + thread / STEP_VECTORS) * STRIDE + thread % STEP_VECTORS;
    UNROLLED(load, TOKEN_LOADS) if (TOKENS * STEP_VECTORS % THREADS == 0 || load * THREADS + thread < TOKENS * STEP_VECTORS)
        staged[first + load * THREADS / STEP_VECTORS * STRIDE] = inputs[load];
    barrier();
}

#define IS_UP(i) (GATED && i >= HELD / 2)
#define FAMILY_OF(i) (IS_UP(i) ? FAMILY_1 : family)
#define ROWS_AHEAD(i) (i * SUBGROUP / UNIT_GROUPS % RESULT_ROWS)

// Past the matrix's end, any weights do: no result is stored there, or the inputs are zero.
Address tile_of(const uint family, const uint i) {
    uint tile = min(first_row + ROWS_AHEAD(i) / TILE_ROWS * TILE_ROWS, width_of(segment) - 1) / TILE_ROWS;
    return tile_of_expert(family, IS_UP(i) ? 1 : segment, expert, tile);
}

uint own_group(uint unit) {
    uint g = gl_SubgroupInvocationID % UNIT_GROUPS;
    return USES_FLOATS && GROUPS % UNIT_GROUPS != 0 ? min(g, GROUPS - 1 - unit * UNIT_GROUPS) : g;
}

// Weights 0 and 2 of a quad, then 1 and 3. A code in the low bits of the half 1024 is that half plus the code, and so
// is one four bits up in 64, which saves a shift.
f16vec4 quad_halves(const uint family, const uint i, const uint quad) {
    if (IS_FLOAT(family)) {
        if (family != (PI_FLOAT | 16)) return f16vec4(quad_floats(family, groups[i], quad).xzyw * half_gains[uint(IS_UP(i))]);
        uvec4 words = groups[i].words[quad / 2];
        return f16vec4(unpackFloat2x16(words[quad % 2 * 2]), unpackFloat2x16(words[quad % 2 * 2 + 1])).xzyw;
    }
    bool nibbles = (family & PI_BITS) == 4 && family < PI_TABLE, raised = nibbles && quad % 2 == 1;
    uint codes = nibbles ? groups[i].words[0][quad / 2] : quad_codes(family, groups[i], quad);
    uvec2 pairs = uvec2(codes, codes >> 8) & (raised ? 0x00F000F0 : nibbles ? 0x000F000F : 0x00FF00FF) | bases[uint(raised)];
    f16vec4 centred = f16vec4(unpackFloat2x16(pairs.x), unpackFloat2x16(pairs.y)) - float16_t((raised ? 64 : 1024) + PI_ZERO_CODE(family));
    return fma(centred, f16vec4(scales[i][quad / 4]), f16vec4(-scales[i][2 + quad / 4]));
}

void unpack(const uint family, const uint i, const uint quad) {
    f16vec4 halves = quad_halves(family, i, quad);
    if (QUARTETS != 0) {
        UNROLLED(e, 4) rights[i / 2][i % 2 * 4 + e] = halves[e];
    } else {
        uint item = i * SUBGROUP + gl_SubgroupInvocationID, at = (gl_SubgroupID * PART_ROWS + item / 4) * PATCH_STRIDE + item % 4;
        patches[at] = packFloat2x16(halves.xy);
        patches[at + 4] = packFloat2x16(halves.zw);
    }
}

void multiply_left(const uint l, uint at) {
    LeftMatrix left;
    coopMatLoad(left, staged, at + l * MATRIX_M * STRIDE, STRIDE, BY_ROWS);
    UNROLLED(r, RIGHTS) sums[l][r] = coopMatMulAdd(left, rights[r], sums[l][r]);
}

// Floats take too many registers to be held twice, so each vector is replaced as soon as it has been used.
void refill(const uint family, const uint i, const uint quad, uint next_unit) {
    uint vector = quad * (family & PI_BITS) / 32;
    if (IS_FLOAT(family) && (quad + 1) * (family & PI_BITS) % 32 == 0)
        groups[i].words[vector] = load_floats(family, tiles[i], next_unit * UNIT_GROUPS + own_group(next_unit), own_row, vector, ROWS_AHEAD(i) % TILE_ROWS);
}

Group fetch_group(const uint family, const uint i, uint unit) {
    return load_group(family, tiles[i], unit, own_group(unit), own_row, ROWS_AHEAD(i) % TILE_ROWS);
}

// Starts on the codes that have been on their way, and sends for the next.
void take_unit(const uint family, const uint i, uint next_unit) {
    if (IS_FLOAT(family)) return;
    groups[i] = next_groups[i];
    scales[i] = f16vec4(group_scales(family, groups[i]) * half_gains[uint(IS_UP(i))]);
    next_groups[i] = fetch_group(family, i, next_unit);
}

void multiply_quad(const uint family, const uint quad, uint unit, uint next_unit) {
    uint step = unit * UNIT_STEPS + quad / STEP_QUADS;
    if (quad % STEP_QUADS == 0) fetch_tokens(min(step + 1, end_unit * UNIT_STEPS - 1));
    WRITTEN_OUT(i, HELD, unpack(FAMILY_OF(i), i, quad))
    if (QUARTETS == 0) subgroupBarrier();
    UNROLLED(k, 16 / MATRIX_K) {
        if (QUARTETS == 0) UNROLLED(r, RIGHTS)
            coopMatLoad(rights[r], patches, (gl_SubgroupID * PART_ROWS + r * MATRIX_N) * PATCH_STRIDE + 4 * k, PATCH_STRIDE, BY_COLUMNS);
        uint at = step % 2 * TOKENS * STRIDE + quad % STEP_QUADS * 2 + k;
        WRITTEN_OUT(l, LEFTS, multiply_left(l, at))
    }
    if (QUARTETS == 0) subgroupBarrier();
    if (USES_FLOATS) UNROLLED(i, HELD) refill(FAMILY_OF(i), i, quad, next_unit);
    if ((quad + 1) % STEP_QUADS == 0) stage_tokens(step + 1);
}

void multiply(const uint family, uint first_unit) {
    WRITTEN_OUT(i, HELD, tiles[i] = tile_of(FAMILY_OF(i), i); groups[i] = next_groups[i] = fetch_group(FAMILY_OF(i), i, first_unit))
    stage_tokens(first_unit * UNIT_STEPS);
    [[dont_unroll]] for (uint unit = first_unit; unit < end_unit; unit++) {
        uint next_unit = min(unit + 1, end_unit - 1);
        if (USES_CODES) { WRITTEN_OUT(i, HELD, take_unit(FAMILY_OF(i), i, next_unit)) }
        if (MATRIX_K == 16) {
            WRITTEN_OUT(quad, 8, multiply_quad(family, quad, unit, next_unit))
        } else { // many small products take long to compile
            [[dont_unroll]] for (uint quad = 0; quad < 8; quad++) multiply_quad(family, quad, unit, next_unit);
        }
    }
}

#include "slices.glsl"
#include "results.glsl"

// Halves are multiplied as they are.
float half_gain_of(uint matrix) {
    return PICK(matrix, FAMILY_0, FAMILY_1, FAMILY_2) == (PI_FLOAT | 16) ? 1 : Floats(retreat(OF_SEGMENT(matrix, args.weights), 4)).at[0];
}

void main() {
    thread = gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID;
    uint block = WORKGROUP.y, slices = EXPERTS != 0 ? 1 : gl_NumWorkGroups.z;
    uint first_unit = WORKGROUP.z * UNITS / slices;
    end_unit = (WORKGROUP.z + 1) * UNITS / slices;
    segment = find_segment(block, SUBGROUPS * RESULT_ROWS);
    first_row = (block * SUBGROUPS + gl_SubgroupID) * RESULT_ROWS;
    own_row = first_row % TILE_ROWS + gl_SubgroupInvocationID / UNIT_GROUPS;
    bases = uvec2(0x64006400, 0x54005400) + (args.count >> 31); // as constants, they would cost an instruction of their own
    uvec3 share = EXPERTS != 0 ? Words4(SORTED).at[WORKGROUP.x].xyz
                               : uvec3(0, WORKGROUP.x * TOKENS, min(args.count - WORKGROUP.x * TOKENS, TOKENS));
    expert = share.x, first_place = share.y, token_count = share.z;
    if (token_count == 0) return;
    UNROLLED(load, TOKEN_LOADS)
        input_at[load] = halves_at(slot_at((load * THREADS + thread) / STEP_VECTORS) / SHARING, thread % STEP_VECTORS);
    fetch_tokens(first_unit * UNIT_STEPS);
    half_gains = vec2(half_gain_of(segment), half_gain_of(GATED ? 1 : segment));
    uint own_slots[CEIL_DIV(TOKENS, THREADS)];
    float own_factors[CEIL_DIV(TOKENS, THREADS)];
    UNROLLED(i, own_slots.length()) {
        own_slots[i] = slot_at(i * THREADS + thread);
        own_factors[i] = Floats(args.operand).at[own_slots[i] / SHARING];
    }
    load_tables();

    UNROLLED(l, LEFTS) UNROLLED(r, RIGHTS) sums[l][r] = SumMatrix(0);
#define MULTIPLY(family) multiply(family, first_unit)
    WITH_FAMILY(segment, MULTIPLY)
    UNROLLED(i, own_slots.length())
        if (i * THREADS + thread < TOKENS) slots[i * THREADS + thread] = own_slots[i], factors[i * THREADS + thread] = own_factors[i];
    if (slices > 1 && !add_slices(WORKGROUP.y * CEIL_DIV(args.count, TOKENS) + WORKGROUP.x, slices)) return;

    // Keep this loop in main: a build that had it in a function ran eight times slower on NVIDIA's driver 580.
    uint base = gl_SubgroupID * ROUND_VECTORS;
    barrier();
    [[dont_unroll]] for (uint first = 0; first * MATRIX_M < token_count; first += ROUND_LEFTS) {
        // Indexed by `first`, the sums would fall out of registers.
        WRITTEN_OUT(l, LEFTS, if (l / ROUND_LEFTS * ROUND_LEFTS == first) stage_sums(l, base))
        subgroupBarrier();
        finish_round(base, first * MATRIX_M);
        subgroupBarrier();
    }
}
