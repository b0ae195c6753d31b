#version 460
// Turns a token's row into the operand of a matrix product: halves, scaled by a power of two so that they can't
// overflow, and a float factor that undoes that and applies the norm. Each four are stored in the order 0, 2, 1, 3,
// which is how the product unpacks codes.
#include "common.glsl"
#include "reduce.glsl"
#include "weights.glsl"

DECLARE_ARGUMENTS(RowArguments)

const uint QUADS = UNITS * UNIT_GROUPS * PI_GROUP / 4;

vec4 load_quad(Address base, uint first, uint quad) {
    if (COLUMNS % 4 == 0) return quad < COLUMNS / 4 ? Floats4(base).at[first / 4 + quad] : vec4(0);
    vec4 x;
    UNROLLED(i, 4) x[i] = 4 * quad + i < COLUMNS ? Floats(base).at[first + 4 * quad + i] : 0;
    return x;
}

vec4 gains(uint quad) { return NORM == NORM_WITH_GAINS ? load_quad(args.next.gains, 0, quad) : vec4(1); }

void main() {
    uint token = WORKGROUP.x, largest = 0;
    float squares = 0;
    for (uint quad = gl_LocalInvocationIndex; quad < QUADS; quad += THREADS) {
        vec4 x = load_quad(args.inputs[0], token * COLUMNS, quad), gained = x * gains(quad);
        squares += dot(x, x);
        UNROLLED(i, 4) largest = max(largest, magnitude_bits(gained[i]));
    }
    largest = workgroup_max(largest);
    float factor = NORM != 0 ? norm_factor(workgroup_sum(squares), COLUMNS) : 1;
    if (gl_LocalInvocationIndex == 0) OutFloats(args.next.operand).at[token] = factor * undo_half_gain(largest);
    for (uint quad = gl_LocalInvocationIndex; quad < QUADS; quad += THREADS) {
        vec4 x = load_quad(args.inputs[0], token * COLUMNS, quad) * gains(quad) * half_gain(largest);
        OutWords2(args.next.operand).at[2 * halves_at(token, quad / 2) + quad % 2] = uvec2(packHalf2x16(x.xz), packHalf2x16(x.yw));
    }
}
