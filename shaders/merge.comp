#version 460
// Merges the spans of a long attention. A thread has a column; the workgroup's y is the token.
#include "common.glsl"
#define OPERAND_SLOTS THREADS
#include "operand.glsl"

DECLARE_ARGUMENTS(AttentionArguments)

void main() {
    const uint WIDTH = HEADS * HEAD_DIM, STRIDE = HEAD_DIM + 2;
    uint row = WORKGROUP.y, column = GLOBAL_THREAD;
    float result = 0, gain = 0;
    if (column < WIDTH) {
        gain = next_gain(args.next, column);
        uint first = (row * HEADS + column / HEAD_DIM) * args.spans * STRIDE;
        float peak = -3e38, total = 0;
        for (uint batch = 0; batch < args.spans; batch += 8) {
            vec3 spans[8];
            UNROLLED(i, 8) {
                uint at = first + min(batch + i, args.spans - 1) * STRIDE;
                spans[i] = vec3(Floats2(args.partials).at[(at + HEAD_DIM) / 2], Floats(args.partials).at[at + column % HEAD_DIM]);
            }
            UNROLLED(i, 8) {
                if (batch + i >= args.spans) continue;
                float higher = max(peak, spans[i].x), old_share = exp(peak - higher), new_share = exp(spans[i].x - higher);
                total = total * old_share + spans[i].y * new_share;
                result = result * old_share + spans[i].z * new_share;
                peak = higher;
            }
        }
        result /= total;
        OutFloats(args.result).at[row * WIDTH + column] = result;
    }
    write_operand(args.next, column < CEIL_DIV(WIDTH, PI_GROUP) * PI_GROUP, result, gain, row, column, WIDTH);
}
