#version 460
// Spares the host from fetching and scanning whole rows of logits: see pi_step.sieved. The workgroup's y is the row.
// The PARTIAL pass finds each block's maximum, and the other sends those and the blocks that can matter.
#include "common.glsl"

DECLARE_ARGUMENTS(RowArguments) // inputs: the logits and their maxima; `result` and `weight` are those on the host

const uint BLOCKS = CEIL_DIV(COLUMNS, PI_SIEVE_BLOCK), LOADS = CEIL_DIV(BLOCKS, THREADS);
const float LOWEST = -3.402823466e38;

shared float highest[THREADS];

uint row, thread;

float logit_at(uint column) { return Floats(args.inputs[0]).at[row * COLUMNS + min(column, COLUMNS - 1)]; }

float maximum_at(uint block) { return Floats(args.inputs[1]).at[row * BLOCKS + min(block, BLOCKS - 1)]; }

void find_maximum(uint block) {
    float maximum = LOWEST;
    uint magnitude = 0;
    UNROLLED(quad, PI_SIEVE_BLOCK / 4) {
        uint column = block * PI_SIEVE_BLOCK + 4 * quad;
        vec4 logits = COLUMNS % 4 == 0 ? Floats4(args.inputs[0]).at[(row * COLUMNS + min(column, COLUMNS - 4)) / 4]
                                       : vec4(logit_at(column), logit_at(column + 1), logit_at(column + 2), logit_at(column + 3));
        UNROLLED(i, 4) maximum = max(maximum, logits[i]), magnitude = max(magnitude, magnitude_bits(logits[i]));
    }
    if (block < BLOCKS) OutFloats(args.inputs[1]).at[row * BLOCKS + block] = magnitude < INFINITY_BITS ? maximum : not_a_number();
}

// The blocks are dealt into PI_SIEVE_TOP hands, so at least that many reach the lowest of the hands' best.
float find_bar() {
    float best = LOWEST, bar = -LOWEST;
    UNROLLED(load, LOADS) if (load * THREADS + thread < BLOCKS) best = max(best, maximum_at(load * THREADS + thread));
    highest[thread] = best;
    barrier();
    if (thread < PI_SIEVE_TOP) {
        UNROLLED(i, THREADS / PI_SIEVE_TOP) best = max(best, highest[i * PI_SIEVE_TOP + thread]);
        highest[thread] = best;
    }
    barrier();
    UNROLLED(hand, PI_SIEVE_TOP) bar = min(bar, highest[hand]);
    return bar;
}

void main() {
    row = WORKGROUP.y, thread = gl_LocalInvocationIndex;
    if (PARTIAL != 0) {
        find_maximum(GLOBAL_THREAD);
        return;
    }
    uint first = WORKGROUP.x * DEPTH * THREADS + thread, own_block = (first - thread) / PI_SIEVE_BLOCK + thread;
    vec2 own[DEPTH];
    UNROLLED(i, DEPTH) own[i] = vec2(logit_at(first + i * THREADS), maximum_at((first + i * THREADS) / PI_SIEVE_BLOCK));
    if (thread < DEPTH * THREADS / PI_SIEVE_BLOCK && own_block < BLOCKS) OutFloats(args.weight).at[row * BLOCKS + own_block] = maximum_at(own_block);
    float bar = find_bar();
    UNROLLED(i, DEPTH) if (own[i].y >= bar && first + i * THREADS < COLUMNS) OutFloats(args.result).at[row * COLUMNS + first + i * THREADS] = own[i].x;
}
