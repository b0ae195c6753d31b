/* AVX2 with FMA and F16C. */

/* Products come in 16-bit pairs, and are summed there for as long as they fit. With 8-bit codes even one pair could
 * saturate, so those are centred first, their signs are moved to the activations, and each pair is widened. */
#define QUADS_IN_A_SUM(bits) ((bits) > 4 && (bits) < 8 ? 128 >> (bits) : 8)
#include "avx.h"

INLINE vi widen_pairs(__m256i shorts) { return (vi)_mm256_madd_epi16(shorts, _mm256_set1_epi16(1)); }

INLINE vi dot_begin(int bits, vi start) { return (vi){0}; }

INLINE vi dot_add(int bits, vi sum, vu codes, vi x) {
    if (bits == 8) {
        __m256i centred = (__m256i)(codes ^ 0x80808080);
        sum += widen_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8((__m256i)x, centred)));
    } else {
        sum = (vi)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)codes, (__m256i)x));
    }
    __asm__("" : "+x"(sum)); /* or the compiler postpones the additions, and spills every product */
    return sum;
}

INLINE vi dot_end(int bits, vi sum, vi start) { return bits == 8 ? sum : widen_pairs((__m256i)sum) + start; }

INLINE vi pairs_add(vi sum, vi a, vi b) {
    sum += (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    __asm__("" : "+x"(sum));
    return sum;
}

#include "kernels/all.h"

const pi_cpu_tier pi_cpu_avx2 = TIER("avx2");
