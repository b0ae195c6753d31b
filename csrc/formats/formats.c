#include "formats.h"

#include <math.h>

#include "half.h"
#include "layouts.h"
#include "platform.h"

const pi_format pi_formats[] = {
    {"F32", 0, PI_F32, 1, 4, NULL, NULL},
    {"F16", 1, PI_F16, 1, 2, NULL, NULL},
    {"BF16", 30, PI_BF16, 1, 2, NULL, NULL},
    {"Q4_0", 2, PI_FLAT_4, 32, 18, pi_unpack_q4_0, pi_pack_q4_0},
    {"Q4_1", 3, PI_RAISED_4, 32, 20, pi_unpack_q4_1, pi_pack_q4_1},
    {"Q5_0", 6, PI_FLAT_5, 32, 22, pi_unpack_q5_0, pi_pack_q5_0},
    {"Q5_1", 7, PI_RAISED_5, 32, 24, pi_unpack_q5_1, pi_pack_q5_1},
    {"Q8_0", 8, PI_FLAT_8, 32, 34, pi_unpack_q8_0, pi_pack_q8_0},
    {"Q2_K", 10, PI_NESTED_2, 256, 84, pi_unpack_q2_k, pi_pack_q2_k},
    {"Q3_K", 11, PI_NESTED_3, 256, 110, pi_unpack_q3_k, pi_pack_q3_k},
    {"Q4_K", 12, PI_NESTED_4, 256, 144, pi_unpack_q4_k, pi_pack_q4_k},
    {"Q5_K", 13, PI_NESTED_5, 256, 176, pi_unpack_q5_k, pi_pack_q5_k},
    {"Q6_K", 14, PI_NESTED_6, 256, 210, pi_unpack_q6_k, pi_pack_q6_k},
    {"IQ4_NL", 20, PI_FLAT_IQ4, 32, 18, pi_unpack_q4_0, pi_pack_q4_0},
    {"IQ4_XS", 23, PI_NESTED_IQ4, 256, 136, pi_unpack_iq4_xs, pi_pack_iq4_xs},
    {"MXFP4", 39, PI_MXFP4, 32, 17, pi_unpack_mxfp4, pi_pack_mxfp4},
    {"NVFP4", 40, PI_NVFP4, 64, 36, pi_unpack_nvfp4, NULL},
    {"TQ1_0", 34, PI_TERNARY, 256, 54, pi_unpack_tq1_0, NULL},
    {"TQ2_0", 35, PI_TERNARY, 256, 66, pi_unpack_tq2_0, NULL},
    {"IQ1_S", 19, PI_IQ1, 256, 50, pi_unpack_iq1_s, NULL},
    {"IQ1_M", 29, PI_IQ1, 256, 56, pi_unpack_iq1_m, NULL},
    {"IQ2_XXS", 16, PI_IQ2, 256, 66, pi_unpack_iq2_xxs, NULL},
    {"IQ2_XS", 17, PI_IQ2, 256, 74, pi_unpack_iq2_xs, NULL},
    {"IQ2_S", 22, PI_IQ2, 256, 82, pi_unpack_iq2_s, NULL},
    {"IQ3_XXS", 18, PI_IQ3_XXS, 256, 98, pi_unpack_iq3_xxs, NULL},
    {"IQ3_S", 21, PI_IQ3_S, 256, 110, pi_unpack_iq3_s, NULL},
};
const int pi_format_count = PI_COUNT(pi_formats);

const pi_format *pi_format_by_type(uint32_t gguf_type) {
    for (int i = 0; i < pi_format_count; i++)
        if (pi_formats[i].gguf_type == gguf_type) return &pi_formats[i];
    return NULL;
}

const pi_format *pi_format_by_name(const char *name) {
    for (int i = 0; i < pi_format_count; i++)
        if (strcmp(pi_formats[i].name, name) == 0) return &pi_formats[i];
    return NULL;
}

static void dequantize_block(const pi_format *format, const uint8_t *bytes, float *out) {
    pi_block block;
    format->unpack(bytes, &block);
    int family = format->family, zero = PI_ZERO_CODE(family);
    for (int i = 0; family >= PI_TABLE && i < format->block_weights; i++)
        block.codes[i] = (uint8_t)(pi_table_of(family)[block.codes[i]] + zero);
    for (int first = 0; first < format->block_weights; first += 16) {
        float scale, minimum;
        pi_block_scales(family, &block, first, &scale, &minimum);
        for (int i = first; i < first + 16; i++) out[i] = scale * (float)(block.codes[i] - zero) - minimum;
    }
}

void pi_drop_rows(const pi_tensor *tensor, int first_row, int count) {
    const uint8_t *start = pi_row_data(tensor, first_row), *last = pi_row_data(tensor, first_row + count - 1);
    if (tensor->in_file) pi_drop_file_pages(start, (size_t)(last - start) + pi_row_bytes(tensor));
}

void pi_dequantize_row(const pi_tensor *tensor, int row, float *out) {
    const pi_format *format = tensor->format;
    const uint8_t *bytes = pi_row_data(tensor, row);
    switch (format->family) {
    case PI_F32: memcpy(out, bytes, pi_row_bytes(tensor)); break;
    case PI_F16:
        for (int i = 0; i < tensor->columns; i++, bytes += 2) out[i] = pi_half_to_float(read_u16(bytes));
        break;
    case PI_BF16:
        for (int i = 0; i < tensor->columns; i++, bytes += 2) out[i] = pi_bits_float((uint32_t)read_u16(bytes) << 16);
        break;
    default:
        for (int i = 0; i < tensor->columns; i += format->block_weights, bytes += format->block_bytes)
            dequantize_block(format, bytes, out + i);
    }
}
