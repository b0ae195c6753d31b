/* What the tiers with vectors of 256 bits share. */
#pragma once

#include <immintrin.h>

#define LANES 8
#define TILE_TOKENS 4
#define OPEN_TOKENS 4
#define MULTIPLIES_SHORTS
#include "kernels/types.h"

INLINE vf multiply_add(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE vi load_shorts(const void *from) { return (vi)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
INLINE vi load_bytes(const void *from) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }
INLINE void store_halves(void *to, vf x) { _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

INLINE void store_bytes(void *to, vi x) {
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64(to, _mm_packs_epi16(shorts, shorts));
}

INLINE vu look_up(const int8_t *table, vu codes) {
    return (vu)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)codes);
}
