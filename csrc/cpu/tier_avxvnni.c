/* AVX2 with the dot products of VNNI, as in processors that lack AVX-512. */
#include "avx.h"

INLINE vi dot_begin(int bits, vi start) { return start; }

INLINE vi dot_add(int bits, vi sum, vu codes, vi x) {
    return (vi)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)codes, (__m256i)x);
}

INLINE vi dot_end(int bits, vi sum, vi start) { return sum; }

INLINE vi pairs_add(vi sum, vi a, vi b) { return (vi)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b); }

#include "kernels/all.h"

const pi_cpu_tier pi_cpu_avxvnni = TIER("avxvnni");
