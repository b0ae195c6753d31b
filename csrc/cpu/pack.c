/* Repacks weights into the panels that tier.h describes. */
#include "tier.h"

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
    size_t row_bytes =
        family & PI_FLOAT ? pi_row_bytes(tensor) : (size_t)(scale_bytes + groups * 4 * (family & PI_BITS));
    return (pi_cpu_matrix){NULL, row_bytes * (size_t)tier->panel_rows, family};
}

/* Inlined with a constant `size`. It goes a few cache lines of each row at a time. */
static inline void pack_floats(const pi_tensor *tensor, pi_band band, size_t panel_rows, size_t size, uint8_t *panel) {
    size_t columns = (size_t)tensor->columns;
    for (size_t first = 0; first < columns; first += 128) {
        for (int row = 0; row < band.rows; row++) {
            const uint8_t *source = pi_row_data(tensor, band.first_row + row);
            for (size_t column = first; column < PI_MIN(first + 128, columns); column++)
                memcpy(panel + (column * panel_rows + (size_t)row) * size, source + column * size, size);
        }
    }
}

/* Returns the end of the block in the panel. */
static uint8_t *pack_block(const pi_format *format, const uint8_t *source, size_t row, size_t panel_rows,
                           uint8_t *out) {
    int family = format->family, bits = family & PI_BITS, outer_bytes = PI_OUTER_BYTES(family),
        inner_bytes = PI_INNER_BYTES(family);
    pi_block block;
    format->unpack(source, &block);
    if (outer_bytes >= 2) ((uint16_t *)out)[row] = block.scale;
    if (outer_bytes == 4) ((uint16_t *)out)[panel_rows + row] = block.minimum;
    out += (size_t)outer_bytes * panel_rows;
    for (int g = 0; g < format->block_weights / PI_GROUP; g++) {
        for (int i = 0; i < inner_bytes; i++, out += panel_rows) out[row] = (uint8_t)block.inner[g][i];
        uint32_t words[8];
        pi_pack_group(block.codes + g * PI_GROUP, bits, words);
        for (int w = 0; w < bits; w++, out += panel_rows * sizeof *words) ((uint32_t *)out)[row] = words[w];
    }
    return out;
}

void pi_cpu_pack_panel(const pi_tensor *tensor, pi_band band, const pi_cpu_tier *tier, uint8_t *panel) {
    const pi_format *format = tensor->format;
    int panel_rows = tier->panel_rows;
    if (family_in(tier, tensor) == PI_SHORTS) {
        tier->pack_shorts(tensor, band, panel);
    } else if (format->family == PI_F32) {
        pack_floats(tensor, band, (size_t)panel_rows, 4, panel);
    } else if (format->family & PI_FLOAT) {
        pack_floats(tensor, band, (size_t)panel_rows, 2, panel);
    } else {
        for (int row = 0; row < band.rows; row++) {
            const uint8_t *source = pi_row_data(tensor, band.first_row + row);
            uint8_t *out = panel;
            for (int c = 0; c < tensor->columns; c += format->block_weights, source += format->block_bytes)
                out = pack_block(format, source, (size_t)row, (size_t)panel_rows, out);
        }
    }
}
