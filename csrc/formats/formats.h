/* Weight formats. Each is described once, here; back ends see only its family and its unpacked blocks. */
#pragma once

#include <math.h>
#include <string.h>

#include "call.h"
#include "constants.h"
#include "half.h"

/* Every family in use. The CPU compiles a kernel for each. */
#define PI_FAMILIES(X)                                                                                                 \
    X(PI_F32, 32 | PI_FLOAT)                                                                                           \
    X(PI_F16, 16 | PI_FLOAT)                                                                                           \
    X(PI_BF16, 16 | PI_FLOAT | PI_BRAIN)                                                                               \
    X(PI_FLAT_4, 4)                                                                                                    \
    X(PI_FLAT_5, 5)                                                                                                    \
    X(PI_FLAT_8, 8)                                                                                                    \
    X(PI_RAISED_4, 4 | PI_MINIMUM)                                                                                     \
    X(PI_RAISED_5, 5 | PI_MINIMUM)                                                                                     \
    X(PI_NESTED_2, 2 | PI_NESTED | PI_MINIMUM | PI_HALF_GROUPS)                                                        \
    X(PI_NESTED_3, 3 | PI_NESTED | PI_HALF_GROUPS)                                                                     \
    X(PI_NESTED_4, 4 | PI_NESTED | PI_MINIMUM)                                                                         \
    X(PI_NESTED_5, 5 | PI_NESTED | PI_MINIMUM)                                                                         \
    X(PI_NESTED_6, 6 | PI_NESTED | PI_HALF_GROUPS)                                                                     \
    X(PI_TERNARY, 2 | PI_NESTED)                                                                                       \
    X(PI_FLAT_IQ4, 4 | PI_TABLE)                                                                                       \
    X(PI_NESTED_IQ4, 4 | PI_NESTED | PI_TABLE)                                                                         \
    X(PI_MXFP4, 4 | PI_POWER | 2 * PI_TABLE)                                                                           \
    X(PI_NVFP4, 4 | PI_MINIFLOAT | PI_HALF_GROUPS | 2 * PI_TABLE)                                                      \
    X(PI_IQ1, 3 | PI_NESTED | PI_HALF_GROUPS | 3 * PI_TABLE)                                                           \
    X(PI_IQ2, 3 | PI_NESTED | PI_HALF_GROUPS | 4 * PI_TABLE)                                                           \
    X(PI_IQ3_XXS, 4 | PI_NESTED | 5 * PI_TABLE)                                                                        \
    X(PI_IQ3_S, 4 | PI_NESTED | 6 * PI_TABLE)

#define PI_DECLARE_FAMILY(name, value) name = (value),
enum { PI_FAMILIES(PI_DECLARE_FAMILY) };

/* weight = scale * inner scale * (code - zero code) - minimum * inner minimum */
typedef struct {
    uint8_t codes[PI_NESTED_BLOCK];
    /* Each group's PI_INNER_BYTES: its scale; its scale and its minimum; or a byte for each of its halves. */
    int8_t inner[PI_NESTED_BLOCK / PI_GROUP][2];
    uint16_t scale, minimum; /* half precision */
} pi_block;

typedef struct {
    const char *name;
    uint32_t gguf_type;
    int family, block_weights, block_bytes;
    void (*unpack)(const uint8_t *restrict bytes, pi_block *restrict block); /* NULL for PI_FLOAT */
    void (*pack)(const pi_block *restrict block, uint8_t *restrict bytes);   /* NULL if it is only ever read */
} pi_format;

/* Rows of blocks, borrowed from their owner. They may come in evenly spaced runs, as a part of a merged tensor does. */
typedef struct {
    const pi_format *format;
    const uint8_t *data;
    int rows, columns;
    int run_rows;
    size_t run_stride; /* in bytes */
    int matrices;      /* 1, or the number of experts among which the rows are divided */
    bool in_file;      /* the data is a mapped file, whose pages may be dropped */
} pi_tensor;

extern const pi_format pi_formats[];
extern const int pi_format_count;

const pi_format *pi_format_by_type(uint32_t gguf_type);
const pi_format *pi_format_by_name(const char *name);

void pi_dequantize_row(const pi_tensor *tensor, int row, float *out);

/* Gives back the memory behind rows that have been copied, if they are in a file. They stay readable. */
void pi_drop_rows(const pi_tensor *tensor, int first_row, int count);

/* The codebook types look groups of weights up in a grid, whose entries are indices into the family's table.
 * Returns false if the format has no grid of that size. */
bool pi_set_grid(const char *format, const uint8_t *grid, size_t size);

/* Returns false if a weight is not finite, or too large for the format. */
bool pi_quantize_row(const pi_format *format, const float *weights, int count, uint8_t *out);

static inline size_t pi_row_bytes(const pi_tensor *tensor) {
    return (size_t)(tensor->columns / tensor->format->block_weights) * (size_t)tensor->format->block_bytes;
}

static inline const uint8_t *pi_row_data(const pi_tensor *tensor, int row) {
    return tensor->data + (size_t)(row / tensor->run_rows) * tensor->run_stride +
           (size_t)(row % tensor->run_rows) * pi_row_bytes(tensor);
}

/* Back ends cut each matrix into bands of `height` rows. A matrix's last band may be short. */
typedef struct {
    int first_row, rows;
} pi_band;

static inline int pi_bands_in_matrix(const pi_tensor *tensor, int height) {
    return PI_CEIL_DIV(tensor->rows / tensor->matrices, height);
}

static inline pi_band pi_find_band(const pi_tensor *tensor, int height, int index) {
    int rows = tensor->rows / tensor->matrices, bands = pi_bands_in_matrix(tensor, height),
        first = index % bands * height;
    return (pi_band){index / bands * rows + first, PI_MIN(height, rows - first)};
}

static inline const int8_t *pi_table_of(int family) {
    static const int8_t tables[] = PI_TABLES;
    return tables + (family / PI_TABLE - 1) * 16;
}

static inline float pi_unit_of(int family) {
    static const float units[] = PI_TABLE_UNITS;
    return family >= PI_TABLE ? units[family / PI_TABLE - 1] : 1;
}

/* The scale and the minimum of the 16 weights from `first` on. */
static inline void pi_block_scales(int family, const pi_block *block, int first, float *scale, float *minimum) {
    const int8_t *inner = block->inner[first / PI_GROUP];
    int8_t own = inner[family & PI_HALF_GROUPS ? first / 16 % 2 : 0];
    *scale = family & PI_POWER       ? ldexpf(1, (uint8_t)own - 128)
             : family & PI_MINIFLOAT ? pi_half_to_float((uint16_t)(own << 7)) * 128
                                     : pi_half_to_float(block->scale) * pi_unit_of(family);
    *minimum = family & PI_MINIMUM ? pi_half_to_float(block->minimum) : 0;
    if (!(family & PI_NESTED)) return;
    bool share_a_byte = family & PI_MINIMUM && family & PI_HALF_GROUPS;
    *scale *= (float)(share_a_byte ? own & 15 : own);
    if (family & PI_MINIMUM) *minimum *= (float)(share_a_byte ? own >> 4 & 15 : inner[1]);
}

/* Packs a group's eight quads into `bits` zeroed words, from which a shift and a mask give a quad again: four
 * consecutive codes, one a byte. First come the words of low bits, then those of high bits; each plane has the quads in
 * order. Both arrays are of uint32_t, or of vectors of it with a group in each lane. */
#define PI_PACK_QUADS(quads, bits, words)                                                                              \
    _Pragma("GCC unroll 8") for (int q = 0, low = PI_LOW_BITS(bits), high = (bits) - low; q < 8; q++) {                \
        (words)[q * low / 8] |= ((quads)[q] & 0x01010101U * ((1U << low) - 1)) << q * low % 8;                         \
        if (high)                                                                                                      \
            (words)[low + q * high / 8] |= ((quads)[q] >> low & 0x01010101U * ((1U << high) - 1)) << q * high % 8;     \
    }
