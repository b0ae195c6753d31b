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
    return units_of(tensor) * UNIT_BYTES(family) * TILE_ROWS;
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

static inline __attribute__((always_inline)) void pack_bits(const uint8_t *codes, int bits, uint32_t words[8]) {
    uint32_t quads[8];
    memcpy(quads, codes, sizeof quads);
    memset(words, 0, sizeof quads);
    PI_PACK_QUADS(quads, bits, words)
}

static void pack_group(const uint8_t *codes, int bits, uint32_t words[8]) {
    switch (bits) { /* so that each width is compiled with constant shifts */
    case 2: pack_bits(codes, 2, words); break;
    case 3: pack_bits(codes, 3, words); break;
    case 4: pack_bits(codes, 4, words); break;
    case 5: pack_bits(codes, 5, words); break;
    case 6: pack_bits(codes, 6, words); break;
    default: pack_bits(codes, 8, words);
    }
}

/* Puts the `count` words of a unit's group `g` into a plane of vectors. */
static void put_words(const uint32_t *words, size_t count, size_t g, uint32_t *plane) {
    uint32_t *at = plane + g * count / 4 * (4 * TILE_ROWS) + g * count % 4;
    if (count >= 4) memcpy(at, words, VECTOR_BYTES);
    if (count == 8) memcpy(at + 4 * TILE_ROWS, words + 4, VECTOR_BYTES);
    for (size_t i = 0; count < 4 && i < count; i++) at[i] = words[i];
}

/* No weight of the block is larger, though its inner scales and codes may leave it well short. */
static float block_bound(int family, pi_block *block) {
    if (family & PI_NESTED) block->inner[0][0] = block->inner[0][1] = INT8_MAX;
    if (family & PI_MINIFLOAT) return 4096;
    float scale, minimum;
    pi_block_scales(family, block, 0, &scale, &minimum);
    return fabsf(scale) * (float)(family >= PI_TABLE ? 128 : 1 << (family & PI_BITS)) + fabsf(minimum);
}

static float pack_code_row(const pi_tensor *tensor, const uint8_t *source, size_t row, uint8_t *tile) {
    const pi_format *format = tensor->format;
    int family = format->family, bits = family & PI_BITS;
    size_t units = units_of(tensor), low = PI_LOW_BITS(family), scale_bytes = SCALE_BYTES(family);
    size_t unit_words = (size_t)bits * 4 * TILE_ROWS, block_groups = (size_t)format->block_weights / PI_GROUP;
    uint8_t *scales = tile + units * unit_words * sizeof(uint32_t),
            *outer = scales + units * UNIT_GROUPS * TILE_ROWS * scale_bytes;
    pi_block block = {0}, largest = {0};
    for (size_t b = 0; b < (size_t)(tensor->columns / format->block_weights); b++) {
        format->unpack(source + b * format->block_bytes, &block);
        uint16_t halves[] = {block.scale, block.minimum};
        largest.scale = PI_MAX(largest.scale, block.scale & INT16_MAX);
        largest.minimum = PI_MAX(largest.minimum, block.minimum & INT16_MAX);
        if ((uint8_t)block.inner[0][0] > (uint8_t)largest.inner[0][0]) largest.inner[0][0] = block.inner[0][0];
        if (family & PI_NESTED) memcpy(outer + (b * TILE_ROWS + row) * sizeof halves, halves, sizeof halves);
        for (size_t i = 0; i < block_groups; i++) {
            size_t unit = (b * block_groups + i) / UNIT_GROUPS, g = (b * block_groups + i) % UNIT_GROUPS;
            uint32_t words[16], *codes = (uint32_t *)tile + unit * unit_words + row * 4;
            pack_group(block.codes + i * PI_GROUP, bits, words);
            put_words(words, low, g, codes);
            put_words(words + low, (size_t)bits - low, g, codes + low * 4 * TILE_ROWS);
            uint8_t own[4] = {0};
            memcpy(own, halves, sizeof halves);
            if (PI_INNER_BYTES(family)) memcpy(own, block.inner[i], sizeof block.inner[i]);
            for (size_t k = 0; k < scale_bytes; k++)
                scales[((unit * TILE_ROWS + row) * UNIT_GROUPS + g) * scale_bytes + k] = own[k];
        }
    }
    return block_bound(family, &largest);
}

float pi_vk_pack_tile(const pi_tensor *tensor, pi_band band, uint8_t *tile) {
    if (band.rows < TILE_ROWS || tensor->columns % (PI_GROUP * UNIT_GROUPS)) memset(tile, 0, pi_vk_tile_bytes(tensor));
    float largest = 0;
    for (int row = 0; row < band.rows; row++) {
        const uint8_t *source = pi_row_data(tensor, band.first_row + row);
        bool floats = tensor->format->family & PI_FLOAT;
        float bound = (floats ? pack_float_row : pack_code_row)(tensor, source, (size_t)row, tile);
        if (isfinite(bound)) largest = fmaxf(largest, bound); /* a bad row must spoil no other */
    }
    return largest;
}
