/* The matrix kernel: one panel of weights times a few tokens.
 *
 * A lane is an output row, and sums its columns in order. So a token's result doesn't depend on the tile that it falls
 * in, which is why logits are the same, bit for bit, under any batching and any number of threads. */
#pragma once

#define GROUP_BYTES(family) (LANES * (4 * ((family) & PI_BITS) + 6)) /* in a strip, at most */
#define OPEN_GROUPS PI_MIN(256 / LANES, 32)                          /* which fill half of the first cache */
#define LEAST_OPEN_TOKENS 40

typedef vf tile_row[2]; /* one token's PANEL_ROWS results */

/* Fetches ahead of `bytes` of both strips, from `offset` on. Weights that take little work go by so fast that the
 * processor's own prefetching does best, and a long distance gets in its way. */
INLINE void prefetch_ahead(int family, pi_cpu_panel panel, int offset, int bytes) {
    int distance = LANES * (family == PI_SHORTS ? 64 : (family & PI_BITS) >= 8 ? 96 : 256);
    UNROLLED (v, 2)
        UNROLLED (i, PI_CEIL_DIV(bytes, 64)) __builtin_prefetch(panel.strips[v] + offset + 64 * i + distance);
}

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

/* A table's values become codes of as few bits as hold them, since some tiers multiply those faster. */
INLINE int code_bits(int family) {
    static const int table_bits[] = PI_TABLE_BITS;
    return family >= PI_TABLE ? table_bits[family / PI_TABLE - 1] : family & PI_BITS;
}

INLINE int zero_code(int family) { return family < PI_TABLE ? PI_ZERO_CODE(family) : 1 << (code_bits(family) - 1); }

/* Undoes PI_PACK_QUADS for one quad, and looks it up if the family has a table. */
INLINE vu load_quad(int family, const uint8_t *words, int quad) {
    size_t stride = sizeof(vu);
    int low = PI_LOW_BITS(family), high = (family & PI_BITS) - low, shift = quad * high % 8 - low;
    vu codes = (vu)load(words + quad * low / 8 * stride) >> quad * low % 8 & 0x01010101U * ((1U << low) - 1);
    if (high) {
        vu plane = (vu)load(words + (low + quad * high / 8) * stride);
        codes |= (shift < 0 ? plane << -shift : plane >> shift) & 0x01010101U * (((1U << high) - 1) << low);
    }
    if (family < PI_TABLE) return codes;
    int8_t raised[16];
    UNROLLED (i, 16) raised[i] = (int8_t)(pi_table_of(family)[i] + zero_code(family));
    return look_up(raised, codes);
}

/* A group of a panel with nothing left to unpack. */
typedef struct {
    vu codes[8][2];
    vf scales[2][2], minimums[2][2]; /* for each half that has its own */
} open_group;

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
    int bits = code_bits(family), quads = family & PI_HALF_GROUPS ? 4 : 8;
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

/* As pi_block_scales, for the rows of vector `v` of a panel. */
INLINE vf load_scales(int family, const uint8_t *header, const uint8_t *bytes, int half, int v, vf *minimums) {
    vi inner = PI_INNER_BYTES(family) ? load_bytes(bytes + half * PANEL_ROWS + v * LANES) : splat_int(1);
    if (family & PI_POWER) return (vf)((max_ints(inner & 255, splat_int(1)) - 1) << 23);
    if (family & PI_MINIFLOAT) return blend(inner < 8, to_floats(inner) * 0x1p-10F, (vf)((inner << 20) + (119 << 23)));
    vf scales = load_halves(header + v * LANES * sizeof(uint16_t)) * pi_unit_of(family);
    if (family & PI_MINIMUM) *minimums = load_halves(header + (PANEL_ROWS + v * LANES) * sizeof(uint16_t));
    if (!(family & PI_NESTED)) return scales;
    bool share_a_byte = family & PI_MINIMUM && family & PI_HALF_GROUPS;
    if (family & PI_MINIMUM)
        *minimums *= to_floats(share_a_byte ? inner >> 4 & 15 : load_bytes(bytes + PANEL_ROWS + v * LANES));
    return scales * to_floats(share_a_byte ? inner & 15 : inner);
}

/* The place of a group in a panel. */
typedef struct {
    const uint8_t *header, *inner;
    pi_cpu_panel words;
} packed_group;

INLINE packed_group find_group(int family, pi_cpu_panel panel, unsigned index) {
    unsigned block_groups = family & PI_NESTED ? PI_NESTED_BLOCK / PI_GROUP : 1,
             header_bytes = PANEL_ROWS * PI_OUTER_BYTES(family);
    size_t inner_bytes = PANEL_ROWS * (size_t)PI_INNER_BYTES(family), words_bytes = (family & PI_BITS) * sizeof(vu);
    uint8_t *header =
        panel.strips[0] + index / block_groups * (header_bytes + block_groups * (inner_bytes + words_bytes));
    uint8_t *inner = header + header_bytes + index % block_groups * (inner_bytes + words_bytes);
    return (packed_group){header, inner, {{inner + inner_bytes, panel.strips[1] + index * words_bytes}}};
}

INLINE void add_group(int family, int tokens, packed_group packed, const open_group *open, const uint8_t *x,
                      size_t stride, tile_row *sums) {
    if (open) /* the next tile's */
        UNROLLED (t, tokens) __builtin_prefetch(group_at(x, stride, tokens + t));
    int parts = family & PI_HALF_GROUPS ? 2 : 1;
    UNROLLED (half, parts) {
        vi dots[TILE_TOKENS][2];
        dot_codes(family, tokens, packed.words, open, x, stride, half, dots);
        UNROLLED (v, 2) {
            vf minimums = open && family & PI_MINIMUM ? open->minimums[half][v] : splat(0);
            vf scales =
                open ? open->scales[half][v] : load_scales(family, packed.header, packed.inner, half, v, &minimums);
            UNROLLED (t, tokens) {
                const pi_cpu_group *input = group_at(x, stride, t);
                vf product = to_floats(dots[t][v]) * scales;
                vf sum = parts == 1 ? splat(input->sum) : -to_floats(splat_int(input->negated_half_sums[half]));
                if (family & PI_MINIMUM) product = multiply_add(-minimums, sum, product);
                sums[t][v] = multiply_add(product, splat(input->scale), sums[t][v]);
            }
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

INLINE void unpack_group(int family, packed_group packed, open_group *open) {
    prefetch_ahead(family, packed.words, OPEN_GROUPS * GROUP_BYTES(family), GROUP_BYTES(family));
    int parts = family & PI_HALF_GROUPS ? 2 : 1;
    UNROLLED (v, 2) {
        UNROLLED (quad, 8) open->codes[quad][v] = load_quad(family, packed.words.strips[v], quad);
        UNROLLED (half, parts)
            open->scales[half][v] = load_scales(family, packed.header, packed.inner, half, v, &open->minimums[half][v]);
    }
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
        for (int t = 0; t < tokens; t += OPEN_TOKENS)
            code_tile(family, OPEN_TOKENS, panel, open, groups, x + t * stride, stride, out + t);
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
