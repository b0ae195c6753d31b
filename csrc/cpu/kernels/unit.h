/* The tiles of a tier with a matrix unit, which takes over the integer dot products of unpacked weights. Those are
 * exact, so a token's result is the same with the unit and without. They are slow to arrive, so the unit works a few
 * turns ahead of the arithmetic that scales them. A turn is one part of a group, for one tile of tokens. */
#pragma once

#if HAS_MATRIX_UNIT
#define TURNS_AHEAD 3
#define TURNS_KEPT 4

/* Keeps the compiler from holding an address for each token, for which it has too few registers. */
#define OPAQUE(pointer) __asm__("" : "+r"(pointer))

typedef struct {
    const open_group *open;
    const uint8_t *x;                  /* the first group of the tile that the unit is in */
    unsigned turn, turns, part, parts; /* in all, and within a tile */
} unit_cursor;

/* Starts a turn if any is left, and stores the results of the one before. */
INLINE void advance_unit(int family, unit_cursor *at, size_t stride, vi dots[TURNS_KEPT][OPEN_TOKENS][2]) {
    if (at->turn < at->turns) {
        unsigned group = at->part / parts_of(family), half = at->part % parts_of(family);
        unit_multiply(at->turn % 2, at->open[group].codes[4 * half],
                      at->x + group * sizeof(pi_cpu_group) + half * PI_GROUP / 2, stride);
        if (++at->part == at->parts) {
            at->part = 0;
            at->x += OPEN_TOKENS * stride;
        }
    }
    unsigned before = at->turn++ - 1;
    if (before < at->turns) unit_store(before % 2, dots[before % TURNS_KEPT]);
}

/* The same bits as to_floats(dots) * scales, in one float operation: those run at half speed while the unit works.
 * A scale has so few digits that ROUNDER times it is exact, but a bare power of two may be so large as to overflow. */
INLINE vf scale_dots(int family, vi dots, vf scales) {
    if (family & PI_POWER) return to_floats(dots) * scales;
    return multiply_add((vf)(dots + (vi)splat(ROUNDER)), scales, scales * -ROUNDER);
}

INLINE void add_turn(int family, const open_group *open, int half, vi (*dots)[2], const uint8_t *x, size_t stride,
                     tile_row *sums) {
    OPAQUE(dots);
    UNROLLED (t, OPEN_TOKENS) {
        OPAQUE(x);
        if (half == 0) __builtin_prefetch(x + OPEN_TOKENS * stride); /* the next tile's */
        UNROLLED (v, 2)
            sums[t][v] = add_scaled(family, sums[t][v], scale_dots(family, dots[t][v], open->scales[half][v]),
                                    open->minimums[half][v], (const pi_cpu_group *)x, half);
        x += stride;
    }
}

/* Adds the products of the groups in `open` to `out`, for whole tiles of tokens. */
INLINE void unit_tiles(int family, int tokens, const open_group *open, pi_range groups, const uint8_t *x, size_t stride,
                       tile_row *out) {
    vi dots[TURNS_KEPT][OPEN_TOKENS][2];
    unsigned count = (unsigned)(groups.end - groups.begin), parts = count * parts_of(family);
    x += groups.begin * sizeof(pi_cpu_group);
    unit_cursor at = {open, x, .turns = parts * (unsigned)(tokens / OPEN_TOKENS), .parts = parts};
    unit_open(PI_GROUP / parts_of(family));
    for (int i = 0; i < TURNS_AHEAD; i++) advance_unit(family, &at, stride, dots);
    for (; tokens; tokens -= OPEN_TOKENS, out += OPEN_TOKENS, x += OPEN_TOKENS * stride) {
        tile_row sums[OPEN_TOKENS];
        UNROLLED (t, OPEN_TOKENS)
            UNROLLED (v, 2) sums[t][v] = groups.begin ? out[t][v] : splat(0);
#pragma GCC unroll 1
        for (unsigned g = 0; g < count; g++)
            UNROLLED (half, parts_of(family)) {
                advance_unit(family, &at, stride, dots);
                add_turn(family, open + g, half, dots[(at.turn - 1 - TURNS_AHEAD) % TURNS_KEPT],
                         x + g * sizeof(pi_cpu_group), stride, sums);
            }
        UNROLLED (t, OPEN_TOKENS)
            UNROLLED (v, 2) out[t][v] = sums[t][v];
    }
    unit_close();
}
#endif
