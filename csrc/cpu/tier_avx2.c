/* AVX2 with FMA and F16C. */
#include <immintrin.h>

#define LANES 8
#define TILE_TOKENS 4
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

INLINE vi widen_pairs(__m256i shorts) { return (vi)_mm256_madd_epi16(shorts, _mm256_set1_epi16(1)); }

/* Products come in 16-bit pairs. With 4-bit codes a whole group's fit there. With 8-bit codes even one pair could
 * saturate, so those are centred first, and their signs moved to the activations. */
INLINE vi dot_begin(int bits, vi start) { return bits <= 4 || bits == 8 ? (vi){0} : start; }

INLINE vi dot_add(int bits, vi sum, vu codes, vi x) {
    if (bits == 8) {
        __m256i centred = (__m256i)(codes ^ 0x80808080);
        sum += widen_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8((__m256i)x, centred)));
    } else {
        __m256i pairs = _mm256_maddubs_epi16((__m256i)codes, (__m256i)x);
        sum = bits <= 4 ? (vi)_mm256_add_epi16((__m256i)sum, pairs) : sum + widen_pairs(pairs);
    }
    __asm__("" : "+x"(sum)); /* or the compiler postpones the additions, and spills every product */
    return sum;
}

INLINE vi dot_end(int bits, vi sum, vi start) { return bits <= 4 ? widen_pairs((__m256i)sum) + start : sum; }

#include "kernels/all.h"

const pi_cpu_tier pi_cpu_avx2 = {"avx2", PANEL_ROWS, KERNELS};
