/* AVX-512 with the tiles of AMX. It is assembly because GCC's intrinsics don't say that they read memory.
 * Tiles 0 to 3 are the two sets of results, 4 and 5 their activations, and 6 and 7 the two vectors of codes. */
#define OPEN_TOKENS 12
#define HAS_MATRIX_UNIT 1
#include "avx512.h"

#define LOAD(tile, from, stride)                                                                                       \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(from), "r"(stride) : "memory")
#define STORE(tile, to)                                                                                                \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(to), "r"(2 * sizeof(vi)) : "memory")
#define MULTIPLY(result, x, codes)                                                                                     \
    __asm__ volatile("tilezero %tmm" #result "\n\ttdpbssd %tmm" #codes ", %tmm" #x ", %tmm" #result)

#define TILE_SHAPES(columns)                                                                                           \
    {1,                                                                                                                \
     {64, 64, 64, 64, columns, columns, 64, 64},                                                                       \
     {OPEN_TOKENS, OPEN_TOKENS, OPEN_TOKENS, OPEN_TOKENS, OPEN_TOKENS, OPEN_TOKENS, (columns) / 4, (columns) / 4}}

INLINE void unit_open(int columns) {
    static const struct {
        uint8_t palette;
        _Alignas(16) uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes[] = {TILE_SHAPES(PI_GROUP), TILE_SHAPES(PI_GROUP / 2)};
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes[columns < PI_GROUP]));
}

INLINE void unit_multiply(unsigned set, const vu *codes, const void *x, size_t stride) {
    LOAD(6, codes, 2 * sizeof(vu));
    LOAD(7, codes + 1, 2 * sizeof(vu));
    if (set) {
        LOAD(5, x, stride);
        MULTIPLY(2, 5, 6);
        MULTIPLY(3, 5, 7);
    } else {
        LOAD(4, x, stride);
        MULTIPLY(0, 4, 6);
        MULTIPLY(1, 4, 7);
    }
}

INLINE void unit_store(unsigned set, vi dots[][2]) {
    if (set) {
        STORE(2, &dots[0][0]);
        STORE(3, &dots[0][1]);
    } else {
        STORE(0, &dots[0][0]);
        STORE(1, &dots[0][1]);
    }
}

INLINE void unit_close(void) { __asm__ volatile("tilerelease"); }

#include "kernels/all.h"

const pi_cpu_tier pi_cpu_amx = TIER("amx");
