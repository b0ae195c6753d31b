#version 460
// A causal convolution with DEPTH taps, then SiLU. A thread has a column.
#include "common.glsl"
#include "state.glsl"

const uint BATCH = 8; // rows that are loaded at once

void main() {
    uint column = GLOBAL_THREAD;
    if (column >= COLUMNS) return;
    uvec2 run = own_run();
    State state = State(find_state());
    float taps[DEPTH], recent[DEPTH];
    UNROLLED(t, DEPTH) taps[t] = Floats(args.weight).at[t * COLUMNS + column];
    UNROLLED(t, DEPTH - 1) recent[t + 1] = starts_afresh() ? 0 : state.at[t * COLUMNS + column];
    for (uint first = 0; first < run.y; first += BATCH) {
        float x[BATCH];
        UNROLLED(b, BATCH) x[b] = Floats(args.inputs[0]).at[(run.x + min(first + b, run.y - 1)) * COLUMNS + column];
        UNROLLED(b, BATCH) {
            if (first + b >= run.y) continue;
            float sum = 0;
            UNROLLED(t, DEPTH) {
                recent[t] = t + 1 < DEPTH ? recent[min(t + 1, DEPTH - 1)] : x[b];
                sum += recent[t] * taps[t];
            }
            OutFloats(args.result).at[(run.x + first + b) * COLUMNS + column] = sum * sigmoid(sum);
        }
    }
    UNROLLED(t, DEPTH - 1) state.at[t * COLUMNS + column] = recent[t + 1];
}
