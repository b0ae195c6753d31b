// What the mat-vec and the matrix product share: up to three matrices over one input, and what follows them.
// With EXPERTS, a "token" here is a slot: one token with one of its experts.
#include "weights.glsl"

DECLARE_ARGUMENTS(LinearArguments)

const bool GATED = TAIL == PI_OP_GLU;

#define PICK(segment, first, second, third) ((segment) == 0 ? (first) : (segment) == 1 ? (second) : (third))
#define OF_SEGMENT(segment, array) PICK(segment, array[0], array[1], array[2])

// Runs `call(family)` with the segment's family as a constant, compiling each distinct family once.
#define WITH_FAMILY(segment, call) \
    if (WIDTH_2 != 0 && FAMILY_2 != FAMILY_0 && (segment) == 2) { call(FAMILY_2); } \
    else if (WIDTH_1 != 0 && FAMILY_1 != FAMILY_0 && (segment) == 1) { call(FAMILY_1); } \
    else { call(FAMILY_0); }

uint width_of(uint segment) { return PICK(segment, WIDTH_0, WIDTH_1, WIDTH_2); }

// Blocks of `rows` rows are numbered through the segments. Returns the segment, and leaves the block within it.
uint find_segment(inout uint block, uint rows) {
    if (WIDTH_1 == 0 || GATED || block < CEIL_DIV(WIDTH_0, rows)) return 0;
    block -= CEIL_DIV(WIDTH_0, rows);
    if (WIDTH_2 == 0 || block < CEIL_DIV(WIDTH_1, rows)) return 1;
    block -= CEIL_DIV(WIDTH_1, rows);
    return 2;
}

Address tile_of_expert(const uint family, uint matrix, uint expert, uint tile) {
    return find_tile(family, OF_SEGMENT(matrix, args.weights), expert * CEIL_DIV(WIDTH_0, TILE_ROWS) + tile);
}

bool has_bias(uint matrix) { return (BIASES >> matrix & 1) != 0; }

// `extras` are the result's bias, and the up matrix's bias or the residual.
float finish_sums(uint segment, float sum, float up_sum, vec2 extras) {
    float result = sum * OF_SEGMENT(segment, args.scales) + extras.x;
    return GATED ? gated(result, up_sum * args.scales[1] + extras.y) : finish(TAIL, result, extras.y, SCALE);
}
