/* AVX2 with FMA and F16C. */
#include "avx.h"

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

INLINE vi pairs_add(vi sum, vi a, vi b) {
    sum += (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    __asm__("" : "+x"(sum));
    return sum;
}

#include "kernels/all.h"

const pi_cpu_tier pi_cpu_avx2 = TIER("avx2");
