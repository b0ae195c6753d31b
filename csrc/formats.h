/* Weight formats. Each is described once, here; back ends see only its family and its unpacked blocks. */
#pragma once

#include <string.h>

#include "call.h"
#include "constants.h"

/* Every family in use. The CPU compiles a kernel for each. */
#define PI_FAMILIES(X)                                                                                                 \
    X(PI_F32, 32 | PI_FLOAT)                                                                                           \
    X(PI_F16, 16 | PI_FLOAT)                                                                                           \
    X(PI_BF16, 16 | PI_FLOAT | PI_BRAIN)                                                                               \
    X(PI_FLAT_4, 4)                                                                                                    \
    X(PI_FLAT_5, 5)                                                                                                    \
    X(PI_FLAT_8, 8)                                                                                                    \
    X(PI_NESTED_4, 4 | PI_NESTED | PI_MINIMUM)                                                                         \
    X(PI_NESTED_5, 5 | PI_NESTED | PI_MINIMUM)                                                                         \
    X(PI_NESTED_6, 6 | PI_NESTED | PI_HALF_GROUPS)

#define PI_DECLARE_FAMILY(name, value) name = (value),
enum { PI_FAMILIES(PI_DECLARE_FAMILY) };

/* weight = scale * inner scale * (code - zero code) - minimum * inner minimum */
typedef struct {
    uint8_t codes[PI_NESTED_BLOCK];
    /* For each group of a PI_NESTED family: its scale and its minimum, or the scales of its two halves. */
    int8_t inner[PI_NESTED_BLOCK / PI_GROUP][2];
    uint16_t scale, minimum; /* half precision */
} pi_block;

typedef struct {
    const char *name;
    uint32_t gguf_type;
    int family, block_weights, block_bytes;
    void (*unpack)(const uint8_t *restrict bytes, pi_block *restrict block); /* NULL for PI_FLOAT */
} pi_format;

/* A matrix as GGUF stores it: row after row of blocks. It borrows its data. */
typedef struct {
    const pi_format *format;
    const uint8_t *data;
    int rows, columns;
    bool in_file; /* the data is a mapped file, whose pages may be dropped */
} pi_tensor;

extern const pi_format pi_formats[];
extern const int pi_format_count;

const pi_format *pi_format_by_type(uint32_t gguf_type);
const pi_format *pi_format_by_name(const char *name);

void pi_dequantize_row(const pi_tensor *tensor, int row, float *out);

static inline size_t pi_row_bytes(const pi_tensor *tensor) {
    return (size_t)(tensor->columns / tensor->format->block_weights) * (size_t)tensor->format->block_bytes;
}

static inline const uint8_t *pi_row_data(const pi_tensor *tensor, int row) {
    return tensor->data + (size_t)row * pi_row_bytes(tensor);
}

static inline int pi_zero_code(int family) { return family & PI_MINIMUM ? 0 : 1 << ((family & PI_BITS) - 1); }

/* Packs a group's codes into `bits` words, from which a shift and a mask give four consecutive codes, one a byte.
 * Below 8 bits, word w has the low nibbles of quads 2w and 2w + 1, and the words after the fourth have the high bits.
 */
static inline void pi_pack_group(const uint8_t *codes, int bits, uint32_t words[8]) {
    uint32_t quads[8];
    memcpy(quads, codes, sizeof quads);
    if (bits == 8) {
        memcpy(words, quads, sizeof quads);
        return;
    }
    for (int w = 0; w < 4; w++) words[w] = (quads[2 * w] & 0x0F0F0F0F) | (quads[2 * w + 1] & 0x0F0F0F0F) << 4;
    words[4] = words[5] = 0;
    if (bits == 5)
        for (int q = 0; q < 8; q++) words[4] |= (quads[q] >> 4 & 0x01010101) << q;
    if (bits == 6)
        for (int q = 0; q < 8; q++) words[4 + q / 4] |= (quads[q] >> 4 & 0x03030303) << q % 4 * 2;
}
