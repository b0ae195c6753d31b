#version 460
// A tile of rows times a few tokens. Thread (slice, row) sums one slice of the columns for one row, so the operand is
// the same for 32 neighbouring threads and nothing crosses threads until the end. When gated, the second half of the
// slices work on the up matrix. The norm's factor is a scalar, so it is applied to the sums.
#ifdef INTEGER_DOT
#extension GL_EXT_integer_dot_product : require
#endif
#include "common.glsl"
#include "linear.glsl"
#define OPERAND_SLOTS (TOKENS * TILE_ROWS)
#include "operand.glsl"

const uint SLICES = THREADS / TILE_ROWS;
const uint MATRIX_SLICES = GATED ? SLICES / 2 : SLICES;

const uint ITEMS = FORMS == OPERAND_FLOATS ? 9 : 3; // vectors that a group of the operand takes in shared memory

shared float slice_sums[TOKENS * THREADS];
shared float slice_squares[TOKENS * SLICES];
shared uvec4 shared_operand[FORMS != 0 ? TOKENS * GROUPS * ITEMS : 1];

Address operands[TOKENS];
float sums[TOKENS], squares[TOKENS];
Group groups[UNIT_GROUPS];

// Vectors 0 and 1 of a group are its codes, 2 is its facts, and 3 to 10 are its floats.
uvec4 load_operand(uint t, const uint index, uint vector) {
    return Words4(operands[t]).at[vector < 3 ? index * 3 + vector : GROUPS * 3 + index * 8 + vector - 3];
}

uvec4 operand_at(uint t, const uint index, uint vector) {
    if (FORMS == 0) return load_operand(t, index, vector);
    return shared_operand[(t * GROUPS + index) * ITEMS + vector - (FORMS == OPERAND_FLOATS ? 2 : 0)];
}

// Each part of the operand is read by one slice alone, and each such read would otherwise wait on the L2 cache.
void share_operand() {
    if (FORMS == 0) return;
    UNROLLED(t, TOKENS) UNROLLED(pass, CEIL_DIV(GROUPS * ITEMS, THREADS)) {
        uint i = pass * THREADS + gl_LocalInvocationIndex;
        if (i < GROUPS * ITEMS) shared_operand[t * GROUPS * ITEMS + i] = load_operand(t, i / ITEMS, i % ITEMS + (FORMS == OPERAND_FLOATS ? 2 : 0));
    }
    barrier();
}

int dot4(uint codes, uint x) {
#ifdef INTEGER_DOT
    return dotPacked4x8EXT(codes, int(x));
#else
    int sum = 0;
    UNROLLED(i, 4) sum += int(bitfieldExtract(codes, int(8 * i), 8)) * bitfieldExtract(int(x), int(8 * i), 8);
    return sum;
#endif
}

void add_codes(const uint family, Group group, const uint index) {
    vec4 scales = group_scales(family, group);
    UNROLLED(t, TOKENS) {
        uvec4 x[2] = {operand_at(t, index, 0), operand_at(t, index, 1)};
        vec4 facts = uintBitsToFloat(operand_at(t, index, 2));
        ivec2 dots = ivec2(0);
        UNROLLED(quad, 8)
            dots[has(family, PI_HALF_GROUPS) ? quad / 4 : 0] += dot4(quad_codes(family, group, quad), x[quad / 4][quad % 4]);
        vec2 zero = vec2(PI_ZERO_CODE(family)), halves = facts.yz;
        float whole = halves.x + halves.y, product;
        if (has(family, PI_HALF_GROUPS) && has(family, PI_MINIMUM)) product = dot(scales, vec4(dots, -halves));
        else if (has(family, PI_HALF_GROUPS)) product = dot(scales.xy, vec2(dots) - zero * halves);
        else if (has(family, PI_MINIMUM)) product = scales.x * float(dots.x) - scales.z * whole;
        else product = scales.x * (float(dots.x) - zero.x * whole);
        sums[t] += product * facts.x;
        if (NORM != 0) squares[t] += facts.w;
    }
}

void add_floats(const uint family, Group group, const uint index) {
    UNROLLED(t, TOKENS) {
        UNROLLED(quad, 8) sums[t] += dot(quad_floats(family, group, quad), uintBitsToFloat(operand_at(t, index, 3 + quad)));
        if (NORM != 0) squares[t] += uintBitsToFloat(operand_at(t, index, 2).w);
    }
}

// A thread takes a piece at a time: a unit of codes, or one group of floats.
uint piece_groups(const uint family) { return IS_FLOAT(family) ? 1 : UNIT_GROUPS; }

void fetch(const uint family, Address tile, uint piece, uint row) {
    if (piece * piece_groups(family) >= GROUPS) return;
    if (IS_FLOAT(family)) groups[0] = load_group(family, tile, 0, piece, row, TOGETHER);
    else UNROLLED(g, UNIT_GROUPS) groups[g] = load_group(family, tile, piece, g, row, TOGETHER);
}

void sum_slice(const uint family, Address tile, uint slice, uint row) {
    [[dont_unroll]] for (uint piece = slice; piece * piece_groups(family) < GROUPS; piece += MATRIX_SLICES) {
        if (IS_FLOAT(family)) add_floats(family, groups[0], piece);
        else UNROLLED(g, UNIT_GROUPS)
            if (GROUPS % UNIT_GROUPS == 0 || piece * UNIT_GROUPS + g < GROUPS) add_codes(family, groups[g], piece * UNIT_GROUPS + g);
        fetch(family, tile, piece + MATRIX_SLICES, row);
    }
}

float bias_at(uint segment, uint expert, uint row) {
    return has_bias(segment) ? Floats(OF_SEGMENT(segment, args.biases)).at[expert * WIDTH_0 + row] : 0;
}

vec2 load_extras(uint segment, uint expert, uint token, uint row) {
    float other = GATED ? bias_at(1, expert, row) : TAIL == PI_OP_ADD ? Floats(args.second).at[token * WIDTH_0 + row] : 0;
    return vec2(bias_at(segment, expert, row), other);
}

void main() {
    uint thread = gl_LocalInvocationIndex, lane = thread % TILE_ROWS, slice = thread / TILE_ROWS;
    uint tile = WORKGROUP.x, segment = find_segment(tile, TILE_ROWS), first_token = WORKGROUP.y * TOKENS;
    uint expert = EXPERTS != 0 ? uint(Floats(args.second).at[first_token / SLOTS * SLOTS + first_token]) : 0;
    load_tables();

    // Slice t finishes token t. It asks for what it will need now, so that those loads don't wait for the sums.
    uint token = first_token + slice, row = tile * TILE_ROWS + lane;
    bool finishes = slice < TOKENS && token < args.count, stores = finishes && row < width_of(segment);
    vec2 extras = stores ? load_extras(segment, expert, token, row) : vec2(0);
    float gain = stores ? next_gain(args.next, row) : 0;

    UNROLLED(t, TOKENS) {
        operands[t] = advance(args.operand, min(first_token + t, args.count - 1) / SHARING, GROUPS * OPERAND_GROUP_BYTES);
        sums[t] = squares[t] = 0;
    }
    uint matrix = GATED ? slice / MATRIX_SLICES : segment;
#define FETCH(family) fetch(family, tile_of_expert(family, matrix, expert, tile), slice % MATRIX_SLICES, lane)
    WITH_FAMILY(matrix, FETCH) // first, so that the weights and the operand travel together
    share_operand();
#define SUM_SLICE(family) sum_slice(family, tile_of_expert(family, matrix, expert, tile), slice % MATRIX_SLICES, lane)
    WITH_FAMILY(matrix, SUM_SLICE)
    UNROLLED(t, TOKENS) {
        slice_sums[t * THREADS + thread] = sums[t];
        if (NORM != 0 && lane == 0) slice_squares[t * SLICES + slice] = squares[t];
    }
    barrier();

    float result = 0;
    if (stores) {
        vec3 totals = vec3(0);
        UNROLLED(s, MATRIX_SLICES) {
            totals.x += slice_sums[slice * THREADS + s * TILE_ROWS + lane];
            if (GATED) totals.y += slice_sums[slice * THREADS + (MATRIX_SLICES + s) * TILE_ROWS + lane];
            if (NORM != 0) totals.z += slice_squares[slice * SLICES + s];
        }
        if (NORM != 0) totals.xy *= norm_factor(totals.z, COLUMNS);
        result = finish_sums(segment, totals.x, totals.y, extras);
        OutFloats(OF_SEGMENT(segment, args.results)).at[token * width_of(segment) + row] = result;
    }
    write_operand(args.next, finishes, result, gain, token, row, WIDTH_0);
}
