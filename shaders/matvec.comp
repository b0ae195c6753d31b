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

shared float slice_sums[TOKENS * THREADS];
shared float slice_squares[TOKENS * SLICES];

Address operands[TOKENS];
float sums[TOKENS], squares[TOKENS];

int dot4(uint codes, uint x) {
#ifdef INTEGER_DOT
    return dotPacked4x8EXT(codes, int(x));
#else
    int sum = 0;
    UNROLLED(i, 4) sum += int(bitfieldExtract(codes, int(8 * i), 8)) * bitfieldExtract(int(x), int(8 * i), 8);
    return sum;
#endif
}

void add_codes(uint family, Group group, uint index) {
    vec4 scales = group_scales(family, group);
    UNROLLED(t, TOKENS) {
        Words4 operand = Words4(advance(operands[t], index, OPERAND_CODE_BYTES));
        uvec4 x[2] = {operand.at[0], operand.at[1]};
        vec4 facts = uintBitsToFloat(operand.at[2]);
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

void add_floats(uint family, Group group, uint index) {
    UNROLLED(t, TOKENS) {
        Floats4 x = Floats4(advance(operands[t], GROUPS * OPERAND_CODE_BYTES / 16 + index * 8, 16));
        UNROLLED(quad, 8) sums[t] += dot(quad_weights(family, group, quad), x.at[quad]);
        if (NORM != 0) squares[t] += Floats(operands[t]).at[(index + 1) * OPERAND_CODE_BYTES / 4 - 1];
    }
}

void sum_slice(uint family, Address tile, uint slice, uint row) {
    if (has(family, PI_FLOAT)) {
        for (uint index = slice; index < GROUPS; index += MATRIX_SLICES)
            add_floats(family, load_group(family, tile, 0, index, row), index);
        return;
    }
    for (uint unit = slice; unit < UNITS; unit += MATRIX_SLICES) {
        Group groups[UNIT_GROUPS];
        UNROLLED(g, UNIT_GROUPS) groups[g] = load_group(family, tile, unit, g, row);
        UNROLLED(g, UNIT_GROUPS) {
            uint index = unit * UNIT_GROUPS + g;
            if (GROUPS % UNIT_GROUPS == 0 || index < GROUPS) add_codes(family, groups[g], index);
        }
    }
}

void main() {
    uint thread = gl_LocalInvocationIndex, lane = thread % TILE_ROWS, slice = thread / TILE_ROWS;
    uint tile = gl_WorkGroupID.x, segment = find_segment(tile, TILE_ROWS), first_token = gl_WorkGroupID.y * TOKENS;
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
        result = store_result(segment, token, row, totals.x, totals.y, extras);
    }
    write_operand(args.next, finishes, result, gain, token, row, WIDTH_0);
}
