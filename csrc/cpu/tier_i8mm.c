/* NEON with i8mm, whose dot product takes unsigned codes as they are. */
#include "neon.h"

INLINE vi dot_begin(int bits, vi start) { return start; }

INLINE vi dot_add(int bits, vi sum, vu codes, vi x) { return vusdotq_s32(sum, (uint8x16_t)codes, (int8x16_t)x); }

#include "kernels/all.h"

const pi_cpu_tier pi_cpu_i8mm = TIER("i8mm");
