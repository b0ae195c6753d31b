/* Repacks weights, without loss, into the tiles that shaders/interface.h describes. */
#include <math.h>

#include "half.h"
#include "model.h"

#define VECTOR_BYTES 16

static size_t units_of(const pi_tensor *tensor) { return (size_t)PI_CEIL_DIV(tensor->columns, PI_GROUP * UNIT_GROUPS); }

size_t pi_vk_tile_bytes(const pi_tensor *tensor) {
    int family = tensor->format->family;
    size_t bits = (size_t)(family & PI_BITS);
    if (family & PI_FLOAT) return (size_t)PI_ROUND_UP(tensor->columns, PI_GROUP) * bits / 8 * TILE_ROWS;
    return units_of(tensor) * (bits * VECTOR_BYTES + (family & PI_NESTED ? 10 : 8)) * TILE_ROWS;
}

static float largest_float(int family, const uint8_t *bytes, int count) {
    if (family == PI_F32) {
        int32_t largest = 0, bits;
        for (int i = 0; i < count; i++) {
            memcpy(&bits, bytes + i * sizeof bits, sizeof bits);
            largest = PI_MAX(largest, bits & INT32_MAX);
        }
        return pi_bits_float((uint32_t)largest);
    }
    int16_t largest = 0, bits;
    for (int i = 0; i < count; i++) {
        memcpy(&bits, bytes + i * sizeof bits, sizeof bits);
        bits &= INT16_MAX;
        if (bits > largest) largest = bits;
    }
    return family == PI_F16 ? pi_half_to_float((uint16_t)largest) : pi_bits_float((uint32_t)largest << 16);
}

static float pack_float_row(const pi_tensor *tensor, const uint8_t *source, size_t row, uint8_t *tile) {
    size_t bytes = pi_row_bytes(tensor), whole = bytes / VECTOR_BYTES;
    uint8_t *out = tile + row * VECTOR_BYTES;
    for (size_t v = 0; v < whole; v++)
        memcpy(out + v * TILE_ROWS * VECTOR_BYTES, source + v * VECTOR_BYTES, VECTOR_BYTES);
    memcpy(out + whole * TILE_ROWS * VECTOR_BYTES, source + whole * VECTOR_BYTES, bytes % VECTOR_BYTES);
    return largest_float(tensor->format->family, source, tensor->columns);
}

static void pack_group(int bits, const uint8_t *codes, size_t g, uint32_t *unit) {
    size_t vector = 4 * TILE_ROWS; /* words from one of a row's vectors to the next */
    uint32_t words[8];
    pi_pack_group(codes, bits, words);
    memcpy(unit + (bits == 8 ? 2 * g : g) * vector, words, VECTOR_BYTES);
    if (bits == 8) memcpy(unit + (2 * g + 1) * vector, words + 4, VECTOR_BYTES);
    if (bits == 5) unit[4 * vector + g] = words[4];
    if (bits == 6) memcpy(unit + (4 + g / 2) * vector + g % 2 * 2, words + 4, 2 * sizeof *words);
}

static float pack_code_row(const pi_tensor *tensor, const uint8_t *source, size_t row, uint8_t *tile) {
    const pi_format *format = tensor->format;
    int family = format->family, bits = family & PI_BITS, largest_scale = 0, largest_minimum = 0;
    size_t units = units_of(tensor), unit_words = (size_t)bits * 4 * TILE_ROWS,
           block_groups = (size_t)format->block_weights / PI_GROUP;
    uint32_t *codes = (uint32_t *)tile;
    uint16_t *scales = (uint16_t *)(codes + units * unit_words), *outer = scales + units * UNIT_GROUPS * TILE_ROWS;
    pi_block block = {0};
    for (size_t b = 0; b < (size_t)(tensor->columns / format->block_weights); b++) {
        format->unpack(source + b * format->block_bytes, &block);
        largest_scale = PI_MAX(largest_scale, block.scale & INT16_MAX);
        largest_minimum = PI_MAX(largest_minimum, block.minimum & INT16_MAX);
        if (family & PI_NESTED) {
            outer[(b * TILE_ROWS + row) * 2] = block.scale;
            outer[(b * TILE_ROWS + row) * 2 + 1] = block.minimum;
        }
        for (size_t i = 0; i < block_groups; i++) {
            size_t unit = (b * block_groups + i) / UNIT_GROUPS, g = (b * block_groups + i) % UNIT_GROUPS;
            pack_group(bits, block.codes + i * PI_GROUP, g, codes + unit * unit_words + row * 4);
            memcpy(&scales[(unit * TILE_ROWS + row) * UNIT_GROUPS + g],
                   family & PI_NESTED ? (void *)block.inner[i] : (void *)&block.scale, 2);
        }
    }
    float largest =
        pi_half_to_float((uint16_t)largest_scale) * (float)(1 << bits) + pi_half_to_float((uint16_t)largest_minimum);
    return family & PI_NESTED ? largest * 128 : largest;
}

float pi_vk_pack_tile(const pi_tensor *tensor, int first_row, uint8_t *tile) {
    int rows = PI_MIN(TILE_ROWS, tensor->rows - first_row);
    if (rows < TILE_ROWS || tensor->columns % (PI_GROUP * UNIT_GROUPS)) memset(tile, 0, pi_vk_tile_bytes(tensor));
    float largest = 0;
    for (int row = 0; row < rows; row++) {
        const uint8_t *source = pi_row_data(tensor, first_row + row);
        bool floats = tensor->format->family & PI_FLOAT;
        float bound = (floats ? pack_float_row : pack_code_row)(tensor, source, (size_t)row, tile);
        if (isfinite(bound)) largest = fmaxf(largest, bound); /* a bad row must spoil no other */
    }
    return largest;
}
