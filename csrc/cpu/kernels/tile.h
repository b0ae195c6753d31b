/* The matrix kernel: one panel of weights times a few tokens.
 *
 * A lane is an output row, and sums its columns in order. So a token's result doesn't depend on the tile that it falls
 * in, which is why logits are the same, bit for bit, under any batching and any number of threads. */
#pragma once

#define LEAST_OPEN_TOKENS 40

INLINE pi_cpu_panel advance(pi_cpu_panel panel, size_t bytes) {
    return (pi_cpu_panel){{panel.strips[0] + bytes, panel.strips[1] + bytes}};
}

INLINE vf load_weights(int family, const void *from) {
    if (family == PI_F32) return load(from);
    return family == PI_F16 ? load_halves(from) : (vf)((vu)load_shorts(from) << 16);
}

INLINE void float_tile(int family, int tokens, pi_cpu_panel panel, int columns, const uint8_t *x, size_t stride,
                       tile_row *out) {
    int vector_bytes = LANES * (family & PI_BITS) / 8;
    tile_row sums[TILE_TOKENS];
    UNROLLED (t, tokens) sums[t][0] = sums[t][1] = splat(0);
    for (int c = 0; c < columns; c++, panel = advance(panel, (size_t)vector_bytes)) {
        if (tokens < TILE_TOKENS) prefetch_ahead(family, panel, 0, vector_bytes);
        vf weights[2] = {load_weights(family, panel.strips[0]), load_weights(family, panel.strips[1])};
        UNROLLED (t, tokens) {
            vf value = splat(((const float *)(x + t * stride))[c]);
            UNROLLED (v, 2) sums[t][v] = multiply_add(weights[v], value, sums[t][v]);
        }
    }
    UNROLLED (t, tokens)
        UNROLLED (v, 2) out[t][v] = sums[t][v];
}

INLINE const pi_cpu_group *group_at(const uint8_t *x, size_t stride, int token) {
    return (const pi_cpu_group *)(x + token * stride);
}

INLINE vi splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return splat_int(word);
}

/* The exact dot products of the codes, less the zero code, with the activations, over one half of a group or both.
 * The codes come from `open`, or from `words` if that is NULL. */
INLINE void dot_codes(int family, int tokens, pi_cpu_panel words, const open_group *open, const uint8_t *x,
                      size_t stride, int half, vi dots[][2]) {
    int bits = code_bits(family), quads = 8 / parts_of(family);
    vi starts[TILE_TOKENS][2];
    UNROLLED (t, tokens) {
        const pi_cpu_group *input = group_at(x, stride, t);
        starts[t][0] = starts[t][1] =
            splat_int(family & PI_HALF_GROUPS ? input->negated_half_sums[half] : input->negated_sum) *
            zero_code(family);
        dots[t][0] = dots[t][1] = dot_begin(bits, starts[t][0]);
    }
    UNROLLED (i, quads) {
        int quad = half * quads + i, lines = PI_CEIL_DIV(GROUP_BYTES(family), 64);
        if (!open) /* spread out: in a burst, some are dropped */
            prefetch_ahead(family, words, quad * lines / 8 * 64, ((quad + 1) * lines / 8 - quad * lines / 8) * 64);
        vu codes[2];
        UNROLLED (v, 2) codes[v] = open ? open->codes[quad][v] : load_quad(family, words.strips[v], quad);
        UNROLLED (t, tokens) {
            vi four = splat_word(group_at(x, stride, t)->codes + 4 * quad);
            UNROLLED (v, 2) {
                if (i > 0 && i % QUADS_IN_A_SUM(bits) == 0) {
                    starts[t][v] = dot_end(bits, dots[t][v], starts[t][v]);
                    dots[t][v] = dot_begin(bits, starts[t][v]);
                }
                dots[t][v] = dot_add(bits, dots[t][v], codes[v], four);
            }
        }
    }
    UNROLLED (t, tokens)
        UNROLLED (v, 2) dots[t][v] = dot_end(bits, dots[t][v], starts[t][v]);
}

INLINE void add_group(int family, int tokens, packed_group packed, const open_group *open, const uint8_t *x,
                      size_t stride, tile_row *sums) {
    if (open) /* the next tile's */
        UNROLLED (t, tokens) __builtin_prefetch(group_at(x, stride, tokens + t));
    UNROLLED (half, parts_of(family)) {
        vi dots[TILE_TOKENS][2];
        dot_codes(family, tokens, packed.words, open, x, stride, half, dots);
        UNROLLED (v, 2) {
            vf minimums = open && family & PI_MINIMUM ? open->minimums[half][v] : splat(0);
            vf scales =
                open ? open->scales[half][v] : load_scales(family, packed.header, packed.inner, half, v, &minimums);
            UNROLLED (t, tokens)
                sums[t][v] = add_scaled(family, sums[t][v], to_floats(dots[t][v]) * scales, minimums,
                                        group_at(x, stride, t), half);
        }
    }
}

/* Adds some groups' products to `out`. `open` has those groups, or is NULL. */
INLINE void code_tile(int family, int tokens, pi_cpu_panel panel, const open_group *open, pi_range groups,
                      const uint8_t *x, size_t stride, tile_row *out) {
    tile_row sums[TILE_TOKENS];
    UNROLLED (t, tokens)
        UNROLLED (v, 2) sums[t][v] = open && groups.begin ? out[t][v] : splat(0);
#pragma GCC unroll 1
    for (int g = groups.begin; g < groups.end; g++)
        add_group(family, tokens, find_group(family, panel, (unsigned)g), open ? open + (g - groups.begin) : NULL,
                  x + g * sizeof(pi_cpu_group), stride, sums);
    UNROLLED (t, tokens)
        UNROLLED (v, 2) out[t][v] = sums[t][v];
}

/* For many tokens, each stretch of the panel is unpacked once. Returns how many tokens it did. */
INLINE int open_tiles(int family, int tokens, pi_cpu_panel panel, int columns, const uint8_t *x, size_t stride,
                      tile_row *out) {
    open_group open[OPEN_GROUPS];
    tokens -= tokens % OPEN_TOKENS;
    for (pi_range groups = {0, 0}; groups.end < columns / PI_GROUP;) {
        groups = (pi_range){groups.end, PI_MIN(groups.end + OPEN_GROUPS, columns / PI_GROUP)};
        for (int g = groups.begin; g < groups.end; g++)
            unpack_group(family, find_group(family, panel, (unsigned)g), &open[g - groups.begin]);
#if HAS_MATRIX_UNIT
        unit_tiles(family, tokens, open, groups, x, stride, out);
#else
        for (int t = 0; t < tokens; t += OPEN_TOKENS)
            code_tile(family, OPEN_TOKENS, panel, open, groups, x + t * stride, stride, out + t);
#endif
    }
    return tokens;
}

#ifdef MULTIPLIES_SHORTS
INLINE void shorts_tile(int tokens, pi_cpu_panel panel, int columns, const uint8_t *x, size_t stride, tile_row *out) {
    UNROLLED (t, tokens) out[t][0] = out[t][1] = splat(0);
    for (int left = PI_ROUND_UP(columns, PI_GROUP); left > 0; left -= PI_SHORTS_BLOCK, x += sizeof(pi_cpu_shorts)) {
        const vf *scales = (const vf *)panel.strips[0];
        vi dots[TILE_TOKENS][2];
        UNROLLED (t, tokens) dots[t][0] = dots[t][1] = splat_int(0);
        panel.strips[0] += sizeof(tile_row);
        for (int pair = 0; pair < PI_MIN(left, PI_SHORTS_BLOCK) / 2; pair += 4)
            UNROLLED (i, 4) {
                if (i * sizeof(vi) % 64 == 0) prefetch_ahead(PI_SHORTS, panel, 0, 64);
                vi weights[2] = {(vi)load(panel.strips[0]), (vi)load(panel.strips[1])};
                UNROLLED (t, tokens) {
                    vi two = splat_word(((const pi_cpu_shorts *)(x + t * stride))->codes + 2 * (pair + i));
                    UNROLLED (v, 2) dots[t][v] = pairs_add(dots[t][v], weights[v], two);
                }
                panel = advance(panel, sizeof(vi));
            }
        UNROLLED (t, tokens)
            UNROLLED (v, 2)
                out[t][v] = multiply_add(to_floats(dots[t][v]) * scales[v],
                                         splat(((const pi_cpu_shorts *)(x + t * stride))->scale), out[t][v]);
    }
}
#define CPU_FAMILIES(X) PI_FAMILIES(X) X(PI_SHORTS, 16)
#else
#define CPU_FAMILIES(X) PI_FAMILIES(X)
#define shorts_tile(...) (void)0
#endif

/* Does tiles of `tile` tokens while that many are left, and returns how many are then done. */
INLINE int do_tiles(int family, int tile, int done, int tokens, pi_cpu_panel panel, int columns, const uint8_t *x,
                    size_t stride, tile_row *out) {
    for (; tokens - done >= tile; done += tile) {
        if (family == PI_SHORTS)
            shorts_tile(tile, panel, columns, x + done * stride, stride, out + done);
        else if (family & PI_FLOAT)
            float_tile(family, tile, panel, columns, x + done * stride, stride, out + done);
        else
            code_tile(family, tile, panel, NULL, (pi_range){0, columns / PI_GROUP}, x + done * stride, stride,
                      out + done);
    }
    return done;
}

#define DEFINE_MULTIPLY(family, value)                                                                                 \
    static __attribute__((noinline)) void multiply_##family(int tokens, pi_cpu_panel panel, int columns,               \
                                                            const uint8_t *x, size_t stride, tile_row *out) {          \
        bool opens = pi_cpu_form_for(family) == PI_AS_GROUPS && tokens >= LEAST_OPEN_TOKENS;                           \
        int done = opens ? open_tiles(family, tokens, panel, columns, x, stride, out) : 0;                             \
        done = do_tiles(family, TILE_TOKENS, done, tokens, panel, columns, x, stride, out);                            \
        if (TILE_TOKENS > 4) done = do_tiles(family, 4, done, tokens, panel, columns, x, stride, out);                 \
        if (TILE_TOKENS > 2) done = do_tiles(family, 2, done, tokens, panel, columns, x, stride, out);                 \
        do_tiles(family, 1, done, tokens, panel, columns, x, stride, out);                                             \
    }
CPU_FAMILIES(DEFINE_MULTIPLY)

/* `x` has a row for each token, `stride` bytes apart, in the form that the family takes. */
INLINE void multiply(int family, int tokens, pi_cpu_panel panel, int columns, const void *x, size_t stride,
                     tile_row *out) {
#define CALL_MULTIPLY(family, value)                                                                                   \
    case family: multiply_##family(tokens, panel, columns, x, stride, out); break;
    switch (family) {
        CPU_FAMILIES(CALL_MULTIPLY)
    default: __builtin_unreachable();
    }
}
