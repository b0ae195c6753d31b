/* What the NEON tiers share. */
#pragma once

#include <arm_neon.h>

#define LANES 4
#define TILE_TOKENS 4
#define OPEN_TOKENS 4
#include "kernels/types.h"

INLINE vf multiply_add(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf load_halves(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE vi load_shorts(const void *from) { return (vi)vmovl_u16(vld1_u16(from)); }
INLINE void store_halves(void *to, vf x) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

typedef int8_t four_bytes __attribute__((vector_size(LANES)));

INLINE vi load_bytes(const void *from) {
    four_bytes bytes;
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, vi);
}

INLINE void store_bytes(void *to, vi x) {
    four_bytes bytes = __builtin_convertvector(x, four_bytes);
    memcpy(to, &bytes, sizeof bytes);
}

INLINE vu look_up(const int8_t *table, vu codes) { return (vu)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)codes); }

INLINE vi dot_end(int bits, vi sum, vi start) { return sum; }
