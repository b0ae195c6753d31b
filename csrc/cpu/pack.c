/* Repacks weights, without loss, into the panels that tier.h describes. */
#include "tier.h"

static size_t header_bytes(int family) { return family & PI_MINIMUM ? 4 : 2; }

static size_t inner_bytes(int family) { return family & PI_NESTED ? 2 : 0; }

size_t pi_cpu_panel_bytes(const pi_tensor *tensor, int panel_rows) {
    int family = tensor->format->family;
    if (family & PI_FLOAT) return pi_row_bytes(tensor) * (size_t)panel_rows;
    size_t blocks = (size_t)(tensor->columns / tensor->format->block_weights),
           groups = (size_t)tensor->columns / PI_GROUP;
    size_t group_bytes = inner_bytes(family) + (size_t)(family & PI_BITS) * sizeof(uint32_t);
    return (blocks * header_bytes(family) + groups * group_bytes) * (size_t)panel_rows;
}

/* Inlined with a constant `size`. It goes a cache line of each row at a time. */
static inline void pack_floats(const pi_tensor *tensor, const uint8_t *source, size_t rows, size_t panel_rows,
                               size_t size, uint8_t *panel) {
    size_t columns = (size_t)tensor->columns;
    for (size_t first = 0; first < columns; first += 32)
        for (size_t row = 0; row < rows; row++)
            for (size_t column = first; column < PI_MIN(first + 32, columns); column++)
                memcpy(panel + (column * panel_rows + row) * size, source + (row * columns + column) * size, size);
}

/* Returns the end of the block in the panel. */
static uint8_t *pack_block(const pi_format *format, const uint8_t *source, size_t row, size_t panel_rows,
                           uint8_t *out) {
    int family = format->family, bits = family & PI_BITS;
    pi_block block;
    format->unpack(source, &block);
    ((uint16_t *)out)[row] = block.scale;
    if (family & PI_MINIMUM) ((uint16_t *)out)[panel_rows + row] = block.minimum;
    out += header_bytes(family) * panel_rows;
    for (int g = 0; g < format->block_weights / PI_GROUP; g++) {
        for (size_t i = 0; i < inner_bytes(family); i++, out += panel_rows) out[row] = (uint8_t)block.inner[g][i];
        uint32_t words[8];
        pi_pack_group(block.codes + g * PI_GROUP, bits, words);
        for (int w = 0; w < bits; w++, out += panel_rows * sizeof *words) ((uint32_t *)out)[row] = words[w];
    }
    return out;
}

void pi_cpu_pack_panel(const pi_tensor *tensor, int first_row, int panel_rows, uint8_t *panel) {
    const pi_format *format = tensor->format;
    const uint8_t *source = pi_row_data(tensor, first_row);
    size_t rows = (size_t)PI_MIN(panel_rows, tensor->rows - first_row);
    if (format->family == PI_F32) {
        pack_floats(tensor, source, rows, (size_t)panel_rows, 4, panel);
    } else if (format->family & PI_FLOAT) {
        pack_floats(tensor, source, rows, (size_t)panel_rows, 2, panel);
    } else {
        for (size_t row = 0; row < rows; row++) {
            uint8_t *out = panel;
            for (int c = 0; c < tensor->columns; c += format->block_weights, source += format->block_bytes)
                out = pack_block(format, source, row, (size_t)panel_rows, out);
        }
    }
}
