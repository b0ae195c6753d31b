#version 460
// Turns a token's row into the operand of a matrix product: halves, scaled by a power of two so that they can't
// overflow, and a float factor that undoes that and applies the norm. A thread takes one quad of each group in a unit.
#include "common.glsl"
#include "reduce.glsl"
#include "weights.glsl"

DECLARE_ARGUMENTS(RowArguments)

const uint ITEMS = UNITS * 8, PASSES = CEIL_DIV(ITEMS, THREADS);

vec4 load_quad(Address base, uint first, uint item, uint g) {
    uint quad = (item / 8 * UNIT_GROUPS + g) * 8 + item % 8;
    if (COLUMNS % 4 == 0) return quad < COLUMNS / 4 ? Floats4(base).at[first / 4 + quad] : vec4(0);
    vec4 x;
    UNROLLED(i, 4) x[i] = 4 * quad + i < COLUMNS ? Floats(base).at[first + 4 * quad + i] : 0;
    return x;
}

void main() {
    uint token = WORKGROUP.x, largest = 0;
    float squares = 0;
    vec4 gained[PASSES][UNIT_GROUPS];
    UNROLLED(pass, PASSES) UNROLLED(g, UNIT_GROUPS) {
        uint item = pass * THREADS + gl_LocalInvocationIndex;
        vec4 x = load_quad(args.inputs[0], token * COLUMNS, item, g);
        gained[pass][g] = NORM == NORM_WITH_GAINS ? x * load_quad(args.next.gains, 0, item, g) : x;
        squares += dot(x, x);
        UNROLLED(i, 4) largest = max(largest, magnitude_bits(gained[pass][g][i]));
    }
    largest = workgroup_max(largest);
    float factor = NORM != 0 ? norm_factor(workgroup_sum(squares), COLUMNS) : 1;
    if (gl_LocalInvocationIndex == 0) OutFloats(args.next.operand).at[token] = factor * undo_half_gain(largest);
    UNROLLED(pass, PASSES) {
        uint item = pass * THREADS + gl_LocalInvocationIndex;
        uvec4 evens, odds;
        UNROLLED(g, UNIT_GROUPS) {
            vec4 x = gained[pass][g] * half_gain(largest);
            evens[g] = packHalf2x16(x.xz), odds[g] = packHalf2x16(x.yw);
        }
        if (item >= ITEMS) continue;
        OutWords4 halves = OutWords4(advance(args.next.operand, halves_at(token, 2 * item), 16));
        halves.at[0] = evens;
        halves.at[1] = odds;
    }
}
