/* AVX-512 with VNNI. */
#define OPEN_TOKENS 6
#include "avx512.h"
#include "kernels/all.h"

const pi_cpu_tier pi_cpu_avx512 = TIER("avx512");
