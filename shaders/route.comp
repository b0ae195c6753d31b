#version 460
// Chooses a token's experts. Each expert finds its own rank; ties go to the lower number.
#include "common.glsl"

DECLARE_ARGUMENTS(RowArguments)

const uint BATCHES = CEIL_DIV(EXPERTS, 16);

shared float logits[16 * BATCHES];
shared uint chosen[SLOTS];
shared bool spoiled; // by a logit that is not finite, whether or not it is chosen

void main() {
    uint token = WORKGROUP.x, thread = gl_LocalInvocationIndex;
    if (thread == 0) spoiled = false;
    barrier();
    for (uint expert = thread; expert < 16 * BATCHES; expert += THREADS) {
        float logit = expert < EXPERTS ? Floats(args.inputs[0]).at[token * EXPERTS + expert] : -3.402823466e38;
        logits[expert] = is_finite(logit) ? logit : 0;
        if (!is_finite(logit)) spoiled = true;
    }
    barrier();
    for (uint expert = thread; expert < EXPERTS; expert += THREADS) {
        float own = logits[expert];
        uint rank = 0;
        for (uint first = 0; first < 16 * BATCHES; first += 16)
            UNROLLED(i, 16) rank += uint(logits[first + i] > own) | uint(logits[first + i] == own) & uint(first + i < expert);
        if (rank < SLOTS) chosen[rank] = expert;
    }
    barrier();
    if (thread >= SLOTS) return;
    float total = 0;
    UNROLLED(slot, SLOTS) total += exp(logits[chosen[slot]] - logits[chosen[0]]);
    float weight = exp(logits[chosen[thread]] - logits[chosen[0]]) / total;
    if (GAINS != 0) weight *= Floats(args.weight).at[chosen[thread]];
    OutFloats(args.result).at[token * 2 * SLOTS + thread] = float(chosen[thread]);
    OutFloats(args.result).at[(token * 2 + 1) * SLOTS + thread] = spoiled ? not_a_number() : weight;
}
