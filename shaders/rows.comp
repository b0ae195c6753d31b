#version 460
// Ops that treat each token by itself. A thread has a column; the workgroup's y is the token.
// With OP == PI_OP_LINEAR it only turns its input into a mat-vec's operand.
#include "common.glsl"
#include "reduce.glsl"
#include "weights.glsl"
#define OPERAND_SLOTS THREADS
#include "operand.glsl"

DECLARE_ARGUMENTS(RowArguments)
layout(buffer_reference, buffer_reference_align = 4) buffer MovedFloats { float at[]; };

float input_at(uint which, uint token, uint column) {
    return Floats(args.inputs[which]).at[token * (which == 0 ? WIDTH_0 : which == 1 ? WIDTH_1 : WIDTH_2) + column];
}

float embedding(uint token, uint column) {
    uint row = Words4(args.rows).at[token].x, index = column / PI_GROUP;
    Address tile = find_tile(FAMILY_0, args.weight, row / TILE_ROWS);
    Group group = load_group(FAMILY_0, tile, index / UNIT_GROUPS, index % UNIT_GROUPS, row % TILE_ROWS, 0);
    vec4 weights;
    UNROLLED(quad, 8) if (quad == column / 4 % 8) weights = quad_weights(FAMILY_0, group, quad);
    return weights[column % 4];
}

// The squares in part of a token's input: every `stride` one from `first` on, short of `end`.
float sum_squares(uint token, uint first, uint end, uint stride) {
    float squares = 0;
    if (HEAD_DIM % 4 == 0) {
        for (uint i = first; i < end; i += stride) {
            vec4 x = Floats4(args.inputs[0]).at[token * COLUMNS / 4 + i];
            squares += dot(x, x);
        }
    } else {
        for (uint i = first; i < end; i += stride) squares += input_at(0, token, i) * input_at(0, token, i);
    }
    return squares;
}

// The workgroup sums a whole row together; each thread sums a head by itself.
float column_norm_factor(uint token, uint column) {
    const uint ITEMS = HEAD_DIM % 4 == 0 ? HEAD_DIM / 4 : HEAD_DIM;
    if (HEAD_DIM == COLUMNS) return norm_factor(workgroup_sum(sum_squares(token, gl_LocalInvocationIndex, ITEMS, THREADS)), HEAD_DIM);
    uint first = min(column, COLUMNS - 1) / HEAD_DIM * ITEMS;
    return norm_factor(sum_squares(token, first, first + ITEMS, 1), HEAD_DIM);
}

float compute(uint token, uint column, float factor) {
    if (OP == PI_OP_EMBED) return embedding(token, column) * args.scale;
    if (OP == PI_OP_SLICE) return input_at(0, token, args.first + column);
    if (OP == PI_OP_GLU) return gated(input_at(0, token, WIDTH_0 == 1 ? 0 : column), input_at(1, token, column));
    if (OP == PI_OP_MIX) {
        float sum = 0;
        UNROLLED(slot, SLOTS) sum += input_at(0, token, slot * COLUMNS + column) * input_at(1, token, SLOTS + slot);
        return sum;
    }
    float x = input_at(0, token, column);
    if (OP == PI_OP_ROPE) {
        uint i = column % HEAD_DIM;
        return rotate(x, input_at(0, token, column - i + rope_partner(i)), i, args.rotations, token);
    }
    if (OP == PI_OP_NORM) return GAINS != 0 ? x * factor * Floats(args.weight).at[column % max(GAINS, 1)] : x * factor;
    return finish(OP, x, OP == PI_OP_ADD ? input_at(1, token, column) : 0, args.scale);
}

// Kept rows ascend, so moving them to the front in order overwrites none that is still to move.
void keep_rows(uint column) {
    MovedFloats value = MovedFloats(args.inputs[0]);
    for (uint row = 0; row < args.count; row++)
        value.at[row * COLUMNS + column] = value.at[Words(args.rows).at[row] * COLUMNS + column];
}

void main() {
    uint token = WORKGROUP.y, column = GLOBAL_THREAD;
    if (OP == PI_OP_KEEP_ROWS) {
        if (column < COLUMNS) keep_rows(column);
        return;
    }
    load_tables();
    float factor = OP == PI_OP_NORM ? column_norm_factor(token, column) : 1, value = 0, gain = 0;
    if (column < COLUMNS) {
        gain = next_gain(args.next, column);
        value = compute(token, column, factor);
        if (TAIL != 0) value = finish(TAIL, value, input_at(OP == PI_OP_MIX ? 2 : 1, token, column), args.tail_scale);
        if (OP != PI_OP_LINEAR) OutFloats(args.result).at[token * COLUMNS + column] = value;
    }
    write_operand(args.next, column < GROUPS * PI_GROUP, value, gain, token, column, COLUMNS);
}
