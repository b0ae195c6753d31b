/* The matrix kernel: one panel of weights times a few tokens.
 *
 * A lane is an output row, and sums its columns in order. So a token's result doesn't depend on the tile that it falls
 * in, which is why logits are the same, bit for bit, under any batching and any number of threads. */
#pragma once

#define PREFETCH_BYTES 6144

typedef vf tile_row[2]; /* one token's PANEL_ROWS results */

/* A full tile is slow enough for the processor's own prefetcher. The others wait on memory. */
INLINE void prefetch_ahead(const uint8_t *weights, int bytes) {
    UNROLLED (line, PI_CEIL_DIV(bytes, 64)) __builtin_prefetch(weights + PREFETCH_BYTES + 64 * line);
}

INLINE vf load_weights(int family, const uint8_t *from) {
    if (family == PI_F32) return load(from);
    return family == PI_F16 ? load_halves(from) : (vf)((vu)load_shorts(from) << 16);
}

INLINE void float_tile(int family, int tokens, const uint8_t *panel, int columns, const float *x, size_t stride,
                       tile_row *out) {
    int vector_bytes = LANES * (family & PI_BITS) / 8;
    tile_row sums[TILE_TOKENS];
    UNROLLED (t, tokens) sums[t][0] = sums[t][1] = splat(0);
    for (int c = 0; c < columns; c++, panel += 2 * vector_bytes) {
        if (tokens < TILE_TOKENS) prefetch_ahead(panel, 2 * vector_bytes);
        vf weights[2] = {load_weights(family, panel), load_weights(family, panel + vector_bytes)};
        UNROLLED (t, tokens) {
            vf value = splat(x[t * stride + c]);
            UNROLLED (v, 2) sums[t][v] = multiply_add(weights[v], value, sums[t][v]);
        }
    }
    UNROLLED (t, tokens)
        UNROLLED (v, 2) out[t][v] = sums[t][v];
}

/* Undoes pi_pack_group for one quad. A table's values come out as codes of 8 bits. */
INLINE vu load_quad(int family, const uint8_t *words, int quad) {
    size_t stride = PANEL_ROWS * sizeof(uint32_t);
    int low = PI_LOW_BITS(family), high = (family & PI_BITS) - low, shift = quad * high % 8 - low;
    vu codes = (vu)load(words + quad * low / 8 * stride) >> quad * low % 8 & 0x01010101U * ((1U << low) - 1);
    if (high) {
        vu plane = (vu)load(words + (low + quad * high / 8) * stride);
        codes |= (shift < 0 ? plane << -shift : plane >> shift) & 0x01010101U * (((1U << high) - 1) << low);
    }
    if (family < PI_TABLE) return codes;
    int8_t raised[16];
    UNROLLED (i, 16) raised[i] = (int8_t)(pi_table_of(family)[i] ^ INT8_MIN);
    return look_up(raised, codes);
}

/* The exact dot products of the codes, less the zero code, with the activations, over one half of a group or both. */
INLINE void dot_codes(int family, int tokens, const uint8_t *words, const pi_cpu_group *x, size_t stride, int half,
                      vi dots[][2]) {
    int bits = family >= PI_TABLE ? 8 : family & PI_BITS, quads = family & PI_HALF_GROUPS ? 4 : 8;
    vi starts[TILE_TOKENS];
    UNROLLED (t, tokens) {
        const int32_t *sums = x[t * stride].negated_half_sums;
        starts[t] = splat_int(PI_ZERO_CODE(family) * (family & PI_HALF_GROUPS ? sums[half] : sums[0] + sums[1]));
        dots[t][0] = dots[t][1] = dot_begin(bits, starts[t]);
    }
    UNROLLED (i, quads) {
        int quad = half * quads + i, lines = PI_CEIL_DIV(PANEL_ROWS * (4 * (family & PI_BITS) + 3), 64);
        if (tokens < TILE_TOKENS) /* spread out: in a burst, some are dropped */
            prefetch_ahead(words + quad * lines / 8 * 64, ((quad + 1) * lines / 8 - quad * lines / 8) * 64);
        vu codes[2] = {load_quad(family, words, quad), load_quad(family, words + sizeof(vu), quad)};
        UNROLLED (t, tokens) {
            int32_t four;
            memcpy(&four, x[t * stride].codes + 4 * quad, sizeof four);
            UNROLLED (v, 2) dots[t][v] = dot_add(bits, dots[t][v], codes[v], splat_int(four));
        }
    }
    UNROLLED (t, tokens)
        UNROLLED (v, 2) dots[t][v] = dot_end(bits, dots[t][v], starts[t]);
}

/* As pi_block_scales, for the rows of vector `v` of a panel. */
INLINE vf load_scales(int family, const uint8_t *header, const uint8_t *group, int half, int v, vf *minimums) {
    vi inner = PI_INNER_BYTES(family) ? load_bytes(group + half * PANEL_ROWS + v * LANES) : splat_int(1);
    if (family & PI_POWER) return (vf)((max_ints(inner & 255, splat_int(1)) - 1) << 23);
    if (family & PI_MINIFLOAT) return blend(inner < 8, to_floats(inner) * 0x1p-10F, (vf)((inner << 20) + (119 << 23)));
    vf scales = load_halves(header + v * LANES * sizeof(uint16_t)) * pi_unit_of(family);
    if (family & PI_MINIMUM) *minimums = load_halves(header + (PANEL_ROWS + v * LANES) * sizeof(uint16_t));
    if (!(family & PI_NESTED)) return scales;
    bool share_a_byte = family & PI_MINIMUM && family & PI_HALF_GROUPS;
    if (family & PI_MINIMUM)
        *minimums *= to_floats(share_a_byte ? inner >> 4 & 15 : load_bytes(group + PANEL_ROWS + v * LANES));
    return scales * to_floats(share_a_byte ? inner & 15 : inner);
}

INLINE void add_group(int family, int tokens, const uint8_t *header, const uint8_t *group, const pi_cpu_group *x,
                      size_t stride, tile_row *sums) {
    int parts = family & PI_HALF_GROUPS ? 2 : 1;
    UNROLLED (half, parts) {
        vi dots[TILE_TOKENS][2];
        dot_codes(family, tokens, group + PI_INNER_BYTES(family) * PANEL_ROWS, x, stride, half, dots);
        UNROLLED (v, 2) {
            vf minimums = {0}, scales = load_scales(family, header, group, half, v, &minimums);
            UNROLLED (t, tokens) {
                const pi_cpu_group *input = &x[t * stride];
                vf product = to_floats(dots[t][v]) * scales;
                vf sum = parts == 1 ? splat(input->sum) : -to_floats(splat_int(input->negated_half_sums[half]));
                if (family & PI_MINIMUM) product = multiply_add(-minimums, sum, product);
                sums[t][v] = multiply_add(product, splat(input->scale), sums[t][v]);
            }
        }
    }
}

INLINE void code_tile(int family, int tokens, const uint8_t *panel, int columns, const pi_cpu_group *x, size_t stride,
                      tile_row *out) {
    int block_groups = family & PI_NESTED ? PI_NESTED_BLOCK / PI_GROUP : 1;
    int group_bytes = PANEL_ROWS * ((family & PI_BITS) * 4 + PI_INNER_BYTES(family));
    tile_row sums[TILE_TOKENS];
    UNROLLED (t, tokens) sums[t][0] = sums[t][1] = splat(0);
    for (const pi_cpu_group *end = x + columns / PI_GROUP; x < end;) {
        const uint8_t *header = panel;
        panel += PANEL_ROWS * PI_OUTER_BYTES(family);
#pragma GCC unroll 1
        for (int g = 0; g < block_groups; g++, x++, panel += group_bytes) {
            add_group(family, tokens, header, panel, x, stride, sums);
        }
    }
    UNROLLED (t, tokens)
        UNROLLED (v, 2) out[t][v] = sums[t][v];
}

/* Does a tile of `tile` tokens if that many are left, and returns how many are then done. */
INLINE int try_tile(int family, int tile, int done, int tokens, const uint8_t *panel, int columns, const void *x,
                    size_t stride, tile_row *out) {
    if (tile > TILE_TOKENS || tokens - done < tile) return done;
    if (family & PI_FLOAT)
        float_tile(family, tile, panel, columns, (const float *)x + done * stride, stride, out + done);
    else
        code_tile(family, tile, panel, columns, (const pi_cpu_group *)x + done * stride, stride, out + done);
    return done + tile;
}

#define DEFINE_MULTIPLY(family, value)                                                                                 \
    static __attribute__((noinline)) void multiply_##family(int tokens, const uint8_t *panel, int columns,             \
                                                            const void *x, size_t stride, tile_row *out) {             \
        int done = try_tile(family, TILE_TOKENS, 0, tokens, panel, columns, x, stride, out);                           \
        if (TILE_TOKENS > 4) done = try_tile(family, 4, done, tokens, panel, columns, x, stride, out);                 \
        if (TILE_TOKENS > 2) done = try_tile(family, 2, done, tokens, panel, columns, x, stride, out);                 \
        try_tile(family, 1, done, tokens, panel, columns, x, stride, out);                                             \
    }
PI_FAMILIES(DEFINE_MULTIPLY)

/* `x` has at most TILE_TOKENS rows, `stride` items apart: floats for a float family, otherwise groups. */
INLINE void multiply(int family, int tokens, const uint8_t *panel, int columns, const void *x, size_t stride,
                     tile_row *out) {
#define CALL_MULTIPLY(family, value)                                                                                   \
    case family: multiply_##family(tokens, panel, columns, x, stride, out); break;
    switch (family) {
        PI_FAMILIES(CALL_MULTIPLY)
    default: __builtin_unreachable();
    }
}
