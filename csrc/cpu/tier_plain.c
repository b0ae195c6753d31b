/* Plain C, for any processor. */
#define LANES 4
#define TILE_TOKENS 2
#define OPEN_TOKENS 2
#include "kernels/types.h"

INLINE vf multiply_add(vf a, vf b, vf c) { return a * b + c; }

INLINE vi load_shorts(const void *from) {
    const uint16_t *shorts = from;
    return (vi){shorts[0], shorts[1], shorts[2], shorts[3]};
}

INLINE vf load_halves(const void *from) {
    vi halves = load_shorts(from), rest = halves & 0x7FFF;
    vi magnitude = (vi)((vf)(rest << 13) * 0x1p112F) | ((rest >= 0x7C00) & (int32_t)PI_INFINITY_BITS);
    return (vf)((vu)magnitude | (vu)(halves & 0x8000) << 16);
}

INLINE vi load_bytes(const void *from) {
    const int8_t *bytes = from;
    return (vi){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE void store_halves(void *to, vf x) {
    for (int i = 0; i < LANES; i++) ((uint16_t *)to)[i] = pi_float_to_half(x[i]);
}

INLINE void store_bytes(void *to, vi x) {
    for (int i = 0; i < LANES; i++) ((int8_t *)to)[i] = (int8_t)x[i];
}

INLINE vu look_up(const int8_t *table, vu codes) {
    uint8_t bytes[sizeof codes];
    memcpy(bytes, &codes, sizeof codes);
    for (size_t i = 0; i < sizeof codes; i++) bytes[i] = (uint8_t)table[bytes[i]];
    memcpy(&codes, bytes, sizeof codes);
    return codes;
}

INLINE vi dot_begin(int bits, vi start) { return start; }

/* A byte times a byte fits in 16 bits, and every vector unit multiplies those. */
INLINE vi dot_add(int bits, vi sum, vu codes, vi x) {
    typedef int16_t shorts __attribute__((vector_size(sizeof(vi))));
    vu even = (vu)((shorts)(codes & 0x00FF00FF) * ((shorts)((vu)x << 8) >> 8));
    vu odd = (vu)((shorts)(codes >> 8 & 0x00FF00FF) * ((shorts)x >> 8));
    return sum + ((vi)even >> 16) + ((vi)(even << 16) >> 16) + ((vi)odd >> 16) + ((vi)(odd << 16) >> 16);
}

INLINE vi dot_end(int bits, vi sum, vi start) { return sum; }

#include "kernels/all.h"

const pi_cpu_tier pi_cpu_plain = TIER("plain");
