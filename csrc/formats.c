#include "formats.h"

#include "half.h"

static uint16_t read_u16(const uint8_t *bytes) { return (uint16_t)(bytes[0] | bytes[1] << 8); }

/* `count` bytes hold twice as many codes: first the low nibbles, then the high ones. */
static void split_nibbles(const uint8_t *restrict bytes, int count, uint8_t *restrict codes) {
    for (int i = 0; i < count; i++) codes[i] = bytes[i] & 15;
    for (int i = 0; i < count; i++) codes[count + i] = bytes[i] >> 4;
}

static void unpack_q4_0(const uint8_t *restrict bytes, pi_block *restrict block) {
    block->scale = read_u16(bytes);
    split_nibbles(bytes + 2, 16, block->codes);
}

static void unpack_q5_0(const uint8_t *restrict bytes, pi_block *restrict block) {
    block->scale = read_u16(bytes);
    split_nibbles(bytes + 6, 16, block->codes);
    for (int i = 0; i < 32; i++) block->codes[i] |= (bytes[2 + i / 8] >> i % 8 & 1) << 4;
}

static void unpack_q8_0(const uint8_t *restrict bytes, pi_block *restrict block) {
    block->scale = read_u16(bytes);
    for (int i = 0; i < 32; i++) block->codes[i] = bytes[2 + i] ^ 0x80;
}

/* What Q4_K and Q5_K share: two halves, sixteen 6-bit fields in 12 bytes, and 128 bytes of nibbles. */
static void unpack_k_nibbles(const uint8_t *restrict bytes, const uint8_t *restrict nibbles, pi_block *restrict block) {
    block->scale = read_u16(bytes);
    block->minimum = read_u16(bytes + 2);
    for (int g = 0; g < 4; g++) {
        for (int field = 0; field < 2; field++) {
            int first = bytes[4 + 4 * field + g], low = bytes[12 + g] >> 4 * field & 15;
            block->inner[g][field] = (int8_t)(first & 63);
            block->inner[g + 4][field] = (int8_t)(low | first >> 6 << 4);
        }
    }
    for (int pair = 0; pair < 4; pair++) split_nibbles(nibbles + 32 * pair, 32, block->codes + 64 * pair);
}

static void unpack_q4_k(const uint8_t *restrict bytes, pi_block *restrict block) {
    unpack_k_nibbles(bytes, bytes + 16, block);
}

static void unpack_q5_k(const uint8_t *restrict bytes, pi_block *restrict block) {
    unpack_k_nibbles(bytes, bytes + 48, block);
#pragma GCC unroll 8
    for (int g = 0; g < 8; g++)
        for (int i = 0; i < 32; i++) block->codes[32 * g + i] |= bytes[16 + i] & 1 << g ? 16 : 0;
}

static void unpack_q6_k(const uint8_t *restrict bytes, pi_block *restrict block) {
    for (int half = 0; half < 2; half++) split_nibbles(bytes + 64 * half, 64, block->codes + 128 * half);
#pragma GCC unroll 8
    for (int g = 0; g < 8; g++)
        for (int i = 0; i < 32; i++) block->codes[32 * g + i] |= (bytes[128 + g / 4 * 32 + i] >> g % 4 * 2 & 3) << 4;
    memcpy(block->inner, bytes + 192, 16);
    block->scale = read_u16(bytes + 208);
}

const pi_format pi_formats[] = {
    {"F32", 0, PI_F32, 1, 4, NULL},
    {"F16", 1, PI_F16, 1, 2, NULL},
    {"BF16", 30, PI_BF16, 1, 2, NULL},
    {"Q4_0", 2, PI_FLAT_4, 32, 18, unpack_q4_0},
    {"Q5_0", 6, PI_FLAT_5, 32, 22, unpack_q5_0},
    {"Q8_0", 8, PI_FLAT_8, 32, 34, unpack_q8_0},
    {"Q4_K", 12, PI_NESTED_4, 256, 144, unpack_q4_k},
    {"Q5_K", 13, PI_NESTED_5, 256, 176, unpack_q5_k},
    {"Q6_K", 14, PI_NESTED_6, 256, 210, unpack_q6_k},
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
    int family = format->family, zero = pi_zero_code(family);
    for (int first = 0; first < format->block_weights; first += 16) {
        const int8_t *inner = block.inner[first / PI_GROUP];
        float scale = pi_half_to_float(block.scale), minimum = 0;
        if (family & PI_NESTED) scale *= (float)inner[family & PI_HALF_GROUPS ? first / 16 % 2 : 0];
        if (family & PI_MINIMUM) minimum = pi_half_to_float(block.minimum) * (float)inner[1];
        for (int i = first; i < first + 16; i++) out[i] = scale * (float)(block.codes[i] - zero) - minimum;
    }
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
