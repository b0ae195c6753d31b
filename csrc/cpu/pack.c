/* Repacks weights into the panels that tier.h describes. */
#include "tier.h"

typedef uint32_t four_words __attribute__((vector_size(16)));

/* Takes four words from each of four rows, `stride` bytes apart. Gives a vector for each word, with a row a lane. */
INLINE void transpose(const void *from, size_t stride, four_words out[4]) {
    UNROLLED (r, 4) memcpy(&out[r], (const uint8_t *)from + r * stride, sizeof *out);
    UNROLLED (round, 2) {
        four_words a = out[0], b = out[1], c = out[2], d = out[3];
        out[0] = (four_words){a[0], c[0], a[1], c[1]};
        out[1] = (four_words){a[2], c[2], a[3], c[3]};
        out[2] = (four_words){b[0], d[0], b[1], d[1]};
        out[3] = (four_words){b[2], d[2], b[3], d[3]};
    }
}

static int block_groups(int family) { return family & PI_NESTED ? PI_NESTED_BLOCK / PI_GROUP : 1; }

static int family_in(const pi_cpu_tier *tier, const pi_tensor *tensor) {
    int family = tensor->format->family;
    return tier->pack_shorts && (family == PI_F16 || family == PI_BF16) ? PI_SHORTS : family;
}

pi_cpu_matrix pi_cpu_describe_matrix(const pi_tensor *tensor, const pi_cpu_tier *tier) {
    int family = family_in(tier, tensor), groups = PI_CEIL_DIV(tensor->columns, PI_GROUP);
    int scale_bytes = family == PI_SHORTS
                          ? PI_CEIL_DIV(tensor->columns, PI_SHORTS_BLOCK) * (int)sizeof(float)
                          : groups / block_groups(family) * PI_OUTER_BYTES(family) + groups * PI_INNER_BYTES(family);
    size_t lanes = (size_t)tier->panel_rows / 2,
           strip = lanes * (family & PI_FLOAT ? pi_row_bytes(tensor) : (size_t)groups * 4 * (family & PI_BITS));
    return (pi_cpu_matrix){.strip_bytes = {strip + 2 * lanes * (size_t)scale_bytes, strip}, .family = family};
}

/* Inlined with a constant `size`. It goes a few cache lines of each row at a time. */
INLINE void pack_floats(const pi_tensor *tensor, pi_band band, size_t lanes, size_t size, pi_cpu_panel panel) {
    size_t columns = (size_t)tensor->columns;
    for (size_t first = 0; first < columns; first += 128) {
        for (int row = 0; row < band.rows; row++) {
            const uint8_t *source = pi_row_data(tensor, band.first_row + row);
            uint8_t *out = panel.strips[row / lanes] + row % lanes * size;
            for (size_t column = first; column < PI_MIN(first + 128, columns); column++)
                memcpy(out + column * lanes * size, source + column * size, size);
        }
    }
}

/* Four rows' blocks, from `row` on. Returns the end of the block in the panel. */
INLINE pi_cpu_panel pack_blocks(int family, const pi_block blocks[4], int groups, size_t row, size_t lanes,
                                pi_cpu_panel out) {
    UNROLLED (r, 4) {
        if (PI_OUTER_BYTES(family) >= 2) ((uint16_t *)out.strips[0])[row + r] = blocks[r].scale;
        if (PI_OUTER_BYTES(family) == 4) ((uint16_t *)out.strips[0])[2 * lanes + row + r] = blocks[r].minimum;
    }
    out.strips[0] += 2 * lanes * PI_OUTER_BYTES(family);
    for (int g = 0; g < groups; g++) {
        for (int i = 0; i < PI_INNER_BYTES(family); i++, out.strips[0] += 2 * lanes)
            UNROLLED (r, 4) out.strips[0][row + r] = (uint8_t)blocks[r].inner[g][i];
        four_words quads[8], words[8] = {0};
        UNROLLED (half, 2) transpose(blocks->codes + g * PI_GROUP + half * 16, sizeof *blocks, quads + half * 4);
        PI_PACK_QUADS(quads, family & PI_BITS, words)
        uint32_t *own = row < lanes ? (uint32_t *)out.strips[0] + row : (uint32_t *)out.strips[1] + (row - lanes);
        UNROLLED (w, family & PI_BITS) memcpy(own + w * lanes, &words[w], sizeof *words);
        UNROLLED (v, 2) out.strips[v] += (size_t)(family & PI_BITS) * lanes * sizeof *own;
    }
    return out;
}

INLINE void pack_codes(int family, const pi_tensor *tensor, pi_band band, size_t lanes, pi_cpu_panel panel) {
    const pi_format *format = tensor->format;
    size_t row_bytes = pi_row_bytes(tensor);
    for (int row = 0; row < band.rows; row += 4) {
        int rows = PI_MIN(4, band.rows - row);
        const uint8_t *sources[4];
        for (int r = 0; r < rows; r++) sources[r] = pi_row_data(tensor, band.first_row + row + r);
        pi_block blocks[4] = {0};
        pi_cpu_panel out = panel;
        for (size_t at = 0; at < row_bytes; at += (size_t)format->block_bytes) {
            /* Rows are too short for the processor to find their streams, so the next four are fetched in order. */
            for (size_t line = 0; line < 4 * (size_t)format->block_bytes; line += 64)
                __builtin_prefetch(sources[0] + 4 * (row_bytes + at) + line);
            for (int r = 0; r < rows; r++) format->unpack(sources[r] + at, &blocks[r]);
            out = pack_blocks(family, blocks, format->block_weights / PI_GROUP, (size_t)row, lanes, out);
        }
    }
}

void pi_cpu_pack_panel(const pi_tensor *tensor, pi_band band, const pi_cpu_tier *tier, pi_cpu_panel panel) {
    size_t lanes = (size_t)tier->panel_rows / 2;
#define PACK_FAMILY(family, value)                                                                                     \
    case family:                                                                                                       \
        if ((family) & PI_FLOAT)                                                                                       \
            pack_floats(tensor, band, lanes, ((family) & PI_BITS) / 8, panel);                                         \
        else                                                                                                           \
            pack_codes(family, tensor, band, lanes, panel);                                                            \
        break;
    switch (family_in(tier, tensor)) {
        PI_FAMILIES(PACK_FAMILY)
    default: tier->pack_shorts(tensor, band, panel);
    }
}
