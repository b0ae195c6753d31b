/* Reads the codes and scales of a panel of quantized weights. */
#pragma once

#define GROUP_BYTES(family) (LANES * (4 * ((family) & PI_BITS) + 6)) /* in a strip, at most */
#define OPEN_GROUPS PI_MIN(256 / LANES, 32)                          /* which fill half of the first cache */

/* Fetches ahead of `bytes` of both strips, from `offset` on. Weights that take little work go by so fast that the
 * processor's own prefetching does best, and a long distance gets in its way. */
INLINE void prefetch_ahead(int family, pi_cpu_panel panel, int offset, int bytes) {
    int distance = LANES * (family == PI_SHORTS ? 64 : (family & PI_BITS) >= 8 ? 96 : 256);
    UNROLLED (v, 2)
        UNROLLED (i, PI_CEIL_DIV(bytes, 64)) __builtin_prefetch(panel.strips[v] + offset + 64 * i + distance);
}

/* A table's values become codes of as few bits as hold them, since some tiers multiply those faster. */
INLINE int code_bits(int family) {
    static const int table_bits[] = PI_TABLE_BITS;
    return family >= PI_TABLE ? table_bits[family / PI_TABLE - 1] : family & PI_BITS;
}

/* Of a group, each with a scale of its own. */
INLINE int parts_of(int family) { return family & PI_HALF_GROUPS ? 2 : 1; }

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

/* Adds one part of a group to `sum`. `product` is its dot products times the weights' scales. */
INLINE vf add_scaled(int family, vf sum, vf product, vf minimums, const pi_cpu_group *input, int half) {
    vf codes = parts_of(family) == 1 ? splat(input->sum) : -to_floats(splat_int(input->negated_half_sums[half]));
    if (family & PI_MINIMUM) product = multiply_add(-minimums, codes, product);
    return multiply_add(product, splat(input->scale), sum);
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

INLINE void unpack_group(int family, packed_group packed, open_group *open) {
    prefetch_ahead(family, packed.words, OPEN_GROUPS * GROUP_BYTES(family), GROUP_BYTES(family));
    uint8_t taken_out = HAS_MATRIX_UNIT ? (uint8_t)zero_code(family) : 0; /* a unit multiplies signed bytes */
    UNROLLED (v, 2) {
        UNROLLED (quad, 8) open->codes[quad][v] = (vu)((vb)load_quad(family, packed.words.strips[v], quad) - taken_out);
        UNROLLED (half, parts_of(family))
            open->scales[half][v] = load_scales(family, packed.header, packed.inner, half, v, &open->minimums[half][v]);
    }
}
