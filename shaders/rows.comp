#version 460
// Ops that treat each token by itself. A thread has a column; the workgroup's y is the token.
// With OP == PI_OP_LINEAR it only turns its input into a mat-vec's operand.
#include "common.glsl"
#include "reduce.glsl"
#include "weights.glsl"
#define OPERAND_SLOTS THREADS
#include "operand.glsl"

layout(push_constant) uniform Push { RowArguments args; };
layout(buffer_reference, buffer_reference_align = 4) buffer MovedFloats { float at[]; };

float input_at(uint which, uint token, uint column) { return Floats(args.inputs[which]).at[token * COLUMNS + column]; }

float embedding(uint token, uint column) {
    uint row = Words4(args.rows).at[token].x, index = column / PI_GROUP;
    Address tile = find_tile(FAMILY_0, args.weight, row / TILE_ROWS);
    Group group = load_group(FAMILY_0, tile, index / UNIT_GROUPS, index % UNIT_GROUPS, row % TILE_ROWS);
    vec4 weights;
    UNROLLED(quad, 8) if (quad == column / 4 % 8) weights = quad_weights(FAMILY_0, group, quad);
    return weights[column % 4];
}

float row_norm_factor(uint token) {
    float squares = 0;
    for (uint c = gl_LocalInvocationIndex; c < COLUMNS; c += THREADS) squares += input_at(0, token, c) * input_at(0, token, c);
    return norm_factor(workgroup_sum(squares), args.number);
}

float compute(uint token, uint column, float factor) {
    if (OP == PI_OP_EMBED) return embedding(token, column);
    if (OP == PI_OP_ROPE) {
        uint i = column % HEAD_DIM;
        return rotated(args.inputs[0], token * COLUMNS + column - i, i, args.rotations, token);
    }
    float x = input_at(0, token, column);
    if (OP == PI_OP_NORM) return x * factor * Floats(args.weight).at[column];
    if (OP == PI_OP_GLU) return silu_gate(x, input_at(1, token, column));
    if (OP == PI_OP_ADD) return x + input_at(1, token, column);
    if (OP == PI_OP_SCALE) return x * args.number;
    return x;
}

// Kept rows ascend, so moving them to the front in order overwrites none that is still to move.
void keep_rows(uint column) {
    MovedFloats value = MovedFloats(args.inputs[0]);
    for (uint row = 0; row < args.count; row++)
        value.at[row * COLUMNS + column] = value.at[Words(args.rows).at[row] * COLUMNS + column];
}

void main() {
    uint token = gl_WorkGroupID.y, column = gl_GlobalInvocationID.x;
    if (OP == PI_OP_KEEP_ROWS) {
        if (column < COLUMNS) keep_rows(column);
        return;
    }
    float factor = OP == PI_OP_NORM ? row_norm_factor(token) : 1, value = 0, gain = 0;
    if (column < COLUMNS) {
        gain = next_gain(args.next, column);
        value = compute(token, column, factor);
        if (OP != PI_OP_LINEAR) OutFloats(args.result).at[token * COLUMNS + column] = value;
    }
    write_operand(args.next, column < GROUPS * PI_GROUP, value, gain, token, column, COLUMNS);
}
