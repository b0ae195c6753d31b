#version 460
// Chooses a token's experts. Each expert finds its own rank; ties go to the lower number.
#include "common.glsl"

DECLARE_ARGUMENTS(RowArguments)

shared float logits[EXPERTS];
shared uint chosen[SLOTS];
shared bool spoiled; // by a logit that is not finite, whether or not it is chosen

void main() {
    uint token = WORKGROUP.x, thread = gl_LocalInvocationIndex;
    if (thread == 0) spoiled = false;
    barrier();
    for (uint expert = thread; expert < EXPERTS; expert += THREADS) {
        float logit = Floats(args.inputs[0]).at[token * EXPERTS + expert];
        logits[expert] = is_finite(logit) ? logit : 0;
        if (!is_finite(logit)) spoiled = true;
    }
    barrier();
    for (uint expert = thread; expert < EXPERTS; expert += THREADS) {
        uint rank = 0;
        for (uint other = 0; other < EXPERTS; other++)
            rank += uint(logits[other] > logits[expert] || (logits[other] == logits[expert] && other < expert));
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
