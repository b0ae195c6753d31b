#version 460
// One workgroup sorts the slots by expert, and deals them out in shares of TOKENS for the matrix product.
// The order within an expert varies from run to run, but no slot's result depends on its place.
#extension GL_KHR_memory_scope_semantics : require
#include "common.glsl"

DECLARE_ARGUMENTS(RowArguments) // `first` is the most shares that there can be

shared uint counts[EXPERTS], places[EXPERTS], shares_in_use;

#define COUNT_UP(counter) atomicAdd(counter, 1, gl_ScopeWorkgroup, 0, 0)

uint expert_of(uint slot) { return uint(Floats(args.inputs[0]).at[slot / SLOTS * SLOTS + slot]); }

void main() {
    uint thread = gl_LocalInvocationIndex;
    for (uint expert = thread; expert < EXPERTS; expert += THREADS) counts[expert] = 0;
    barrier();
    for (uint slot = thread; slot < args.count; slot += THREADS) COUNT_UP(counts[expert_of(slot)]);
    barrier();
    for (uint expert = thread; expert < EXPERTS; expert += THREADS) {
        uint place = 0, share = 0;
        for (uint earlier = 0; earlier < expert; earlier++) {
            place += counts[earlier];
            share += CEIL_DIV(counts[earlier], TOKENS);
        }
        places[expert] = place;
        for (uint done = 0; done < counts[expert]; done += TOKENS)
            OutWords4(args.result).at[share++] = uvec4(expert, place + done, min(counts[expert] - done, TOKENS), 0);
        if (expert == EXPERTS - 1) shares_in_use = share;
    }
    barrier();
    for (uint share = shares_in_use + thread; share < args.first; share += THREADS) OutWords4(args.result).at[share] = uvec4(0);
    for (uint slot = thread; slot < args.count; slot += THREADS)
        OutWords(args.result).at[ORDER_AT / 4 + COUNT_UP(places[expert_of(slot)])] = slot;
}
