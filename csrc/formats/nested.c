/* Formats with blocks of 256 weights. */
#include "layouts.h"

UNPACK(q2_k) {
    memcpy(block->inner, bytes, 16);
    for (int half = 0; half < 2; half++) read_plane(bytes + 16 + 32 * half, 32, 2, 0, block->codes + 128 * half);
    block->scale = read_u16(bytes + 80);
    block->minimum = read_u16(bytes + 82);
}

PACK(q2_k) {
    memcpy(bytes, block->inner, 16);
    for (int half = 0; half < 2; half++) write_plane(bytes + 16 + 32 * half, 32, 2, 0, block->codes + 128 * half);
    write_u16(bytes + 80, block->scale);
    write_u16(bytes + 82, block->minimum);
}

UNPACK(q3_k) {
    for (int half = 0; half < 2; half++) read_plane(bytes + 32 + 32 * half, 32, 2, 0, block->codes + 128 * half);
    read_plane(bytes, 32, 1, 2, block->codes);
    uint8_t scales[16];
    read_plane(bytes + 96, 8, 4, 0, scales);
    read_plane(bytes + 104, 4, 2, 4, scales);
    for (int i = 0; i < 16; i++) block->inner[i / 2][i % 2] = (int8_t)(scales[i] - 32);
    block->scale = read_u16(bytes + 108);
}

PACK(q3_k) {
    for (int half = 0; half < 2; half++) write_plane(bytes + 32 + 32 * half, 32, 2, 0, block->codes + 128 * half);
    write_plane(bytes, 32, 1, 2, block->codes);
    uint8_t scales[16];
    for (int i = 0; i < 16; i++) scales[i] = (uint8_t)(block->inner[i / 2][i % 2] + 32);
    write_plane(bytes + 96, 8, 4, 0, scales);
    write_plane(bytes + 104, 4, 2, 4, scales);
    write_u16(bytes + 108, block->scale);
}

/* What Q4_K and Q5_K share: two halves, sixteen 6-bit fields in 12 bytes, and 128 bytes of nibbles. */
static void read_k_nibbles(const uint8_t *restrict bytes, const uint8_t *restrict nibbles, pi_block *restrict block) {
    block->scale = read_u16(bytes);
    block->minimum = read_u16(bytes + 2);
    for (int g = 0; g < 4; g++) {
        for (int field = 0; field < 2; field++) {
            int first = bytes[4 + 4 * field + g], low = bytes[12 + g] >> 4 * field & 15;
            block->inner[g][field] = (int8_t)(first & 63);
            block->inner[g + 4][field] = (int8_t)(low | first >> 6 << 4);
        }
    }
    for (int pair = 0; pair < 4; pair++) read_plane(nibbles + 32 * pair, 32, 4, 0, block->codes + 64 * pair);
}

static void write_k_nibbles(uint8_t *restrict bytes, uint8_t *restrict nibbles, const pi_block *restrict block) {
    write_u16(bytes, block->scale);
    write_u16(bytes + 2, block->minimum);
    for (int g = 0; g < 4; g++) {
        const int8_t *early = block->inner[g], *late = block->inner[g + 4];
        for (int field = 0; field < 2; field++)
            bytes[4 + 4 * field + g] = (uint8_t)(early[field] | late[field] >> 4 << 6);
        bytes[12 + g] = (uint8_t)((late[0] & 15) | late[1] << 4);
    }
    for (int pair = 0; pair < 4; pair++) write_plane(nibbles + 32 * pair, 32, 4, 0, block->codes + 64 * pair);
}

UNPACK(q4_k) { read_k_nibbles(bytes, bytes + 16, block); }

PACK(q4_k) { write_k_nibbles(bytes, bytes + 16, block); }

UNPACK(q5_k) {
    read_k_nibbles(bytes, bytes + 48, block);
    read_plane(bytes + 16, 32, 1, 4, block->codes);
}

PACK(q5_k) {
    write_k_nibbles(bytes, bytes + 48, block);
    write_plane(bytes + 16, 32, 1, 4, block->codes);
}

UNPACK(q6_k) {
    for (int half = 0; half < 2; half++) {
        read_plane(bytes + 64 * half, 64, 4, 0, block->codes + 128 * half);
        read_plane(bytes + 128 + 32 * half, 32, 2, 4, block->codes + 128 * half);
    }
    memcpy(block->inner, bytes + 192, 16);
    block->scale = read_u16(bytes + 208);
}

PACK(q6_k) {
    for (int half = 0; half < 2; half++) {
        write_plane(bytes + 64 * half, 64, 4, 0, block->codes + 128 * half);
        write_plane(bytes + 128 + 32 * half, 32, 2, 4, block->codes + 128 * half);
    }
    memcpy(bytes + 192, block->inner, 16);
    write_u16(bytes + 208, block->scale);
}

UNPACK(iq4_xs) {
    uint8_t scales[8];
    block->scale = read_u16(bytes);
    for (int i = 0; i < 4; i++) read_plane(bytes + 4 + i, 1, 4, 0, scales + 2 * i);
    for (int i = 0; i < 2; i++) read_plane(bytes + 2 + i, 1, 2, 4, scales + 4 * i);
    for (int g = 0; g < 8; g++) {
        block->inner[g][0] = (int8_t)(scales[g] - 32);
        read_plane(bytes + 8 + 16 * g, 16, 4, 0, block->codes + 32 * g);
    }
}

PACK(iq4_xs) {
    uint8_t scales[8];
    for (int g = 0; g < 8; g++) {
        scales[g] = (uint8_t)(block->inner[g][0] + 32);
        write_plane(bytes + 8 + 16 * g, 16, 4, 0, block->codes + 32 * g);
    }
    write_u16(bytes, block->scale);
    for (int i = 0; i < 4; i++) write_plane(bytes + 4 + i, 1, 4, 0, scales + 2 * i);
    for (int i = 0; i < 2; i++) write_plane(bytes + 2 + i, 1, 2, 4, scales + 4 * i);
}

/* A digit t stands for t - 1, and the family's zero code is 2: so the code is 3 - t under an inner scale of -1. */
static void finish_ternary(const uint8_t *scale, pi_block *block) {
    for (int i = 0; i < PI_NESTED_BLOCK; i++) block->codes[i] ^= 3;
    memset(block->inner, -1, sizeof block->inner);
    block->scale = read_u16(scale);
}

/* Each byte is a fraction of 256 whose digits in base 3 are the codes. */
static void read_digits(const uint8_t *restrict bytes, int count, int digits, uint8_t *restrict codes) {
    for (int digit = 0, power = 1; digit < digits; digit++, power *= 3)
        for (int i = 0; i < count; i++) codes[digit * count + i] = (uint8_t)((uint8_t)(bytes[i] * power) * 3 >> 8);
}

UNPACK(tq1_0) {
    read_digits(bytes, 32, 5, block->codes);
    read_digits(bytes + 32, 16, 5, block->codes + 160);
    read_digits(bytes + 48, 4, 4, block->codes + 240);
    finish_ternary(bytes + 52, block);
}

UNPACK(tq2_0) {
    for (int half = 0; half < 2; half++) read_plane(bytes + 32 * half, 32, 2, 0, block->codes + 128 * half);
    finish_ternary(bytes + 64, block);
}
