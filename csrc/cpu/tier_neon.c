/* NEON with dot products. They take signed bytes on both sides, so codes of 8 bits are centred first. */
#include "neon.h"

INLINE vi dot_begin(int bits, vi start) { return bits == 8 ? (vi){0} : start; }

INLINE vi dot_add(int bits, vi sum, vu codes, vi x) {
    return vdotq_s32(sum, (int8x16_t)(bits == 8 ? codes ^ 0x80808080 : codes), (int8x16_t)x);
}

#include "kernels/all.h"

const pi_cpu_tier pi_cpu_neon = TIER("neon");
