/* The primitives of AVX-512 with VNNI. */
#pragma once

#include <immintrin.h>

#define LANES 16
#define TILE_TOKENS 8
#define MULTIPLIES_SHORTS
#include "kernels/types.h"

INLINE vf multiply_add(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE vi load_shorts(const void *from) { return (vi)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE vi load_bytes(const void *from) { return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE void store_halves(void *to, vf x) { _mm256_storeu_si256(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE void store_bytes(void *to, vi x) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)x)); }

INLINE vu look_up(const int8_t *table, vu codes) {
    return (vu)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)codes);
}

INLINE vi dot_begin(int bits, vi start) { return start; }

INLINE vi dot_add(int bits, vi sum, vu codes, vi x) {
    return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)x);
}

INLINE vi dot_end(int bits, vi sum, vi start) { return sum; }

INLINE vi pairs_add(vi sum, vi a, vi b) { return (vi)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b); }
