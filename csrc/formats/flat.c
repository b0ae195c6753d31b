/* Formats with small blocks and one level of scales. */
#include "layouts.h"

#define NEGATIVE 0x8000 /* these files add an offset, where pi_block subtracts a minimum */

UNPACK(q4_0) {
    block->scale = read_u16(bytes);
    read_plane(bytes + 2, 16, 4, 0, block->codes);
}

PACK(q4_0) {
    write_u16(bytes, block->scale);
    write_plane(bytes + 2, 16, 4, 0, block->codes);
}

UNPACK(q4_1) {
    block->scale = read_u16(bytes);
    block->minimum = read_u16(bytes + 2) ^ NEGATIVE;
    read_plane(bytes + 4, 16, 4, 0, block->codes);
}

PACK(q4_1) {
    write_u16(bytes, block->scale);
    write_u16(bytes + 2, block->minimum ^ NEGATIVE);
    write_plane(bytes + 4, 16, 4, 0, block->codes);
}

static void read_five_bits(const uint8_t *restrict bytes, uint8_t *restrict codes) {
    read_plane(bytes + 4, 16, 4, 0, codes);
    for (int i = 0; i < 4; i++) read_plane(bytes + i, 1, 1, 4, codes + 8 * i);
}

static void write_five_bits(uint8_t *restrict bytes, const uint8_t *restrict codes) {
    write_plane(bytes + 4, 16, 4, 0, codes);
    for (int i = 0; i < 4; i++) { /* the multiplication gathers one bit from each of eight bytes */
        uint64_t eight;
        memcpy(&eight, codes + 8 * i, sizeof eight);
        bytes[i] = (uint8_t)((eight >> 4 & 0x0101010101010101U) * 0x0102040810204080U >> 56);
    }
}

UNPACK(q5_0) {
    block->scale = read_u16(bytes);
    read_five_bits(bytes + 2, block->codes);
}

PACK(q5_0) {
    write_u16(bytes, block->scale);
    write_five_bits(bytes + 2, block->codes);
}

UNPACK(q5_1) {
    block->scale = read_u16(bytes);
    block->minimum = read_u16(bytes + 2) ^ NEGATIVE;
    read_five_bits(bytes + 4, block->codes);
}

PACK(q5_1) {
    write_u16(bytes, block->scale);
    write_u16(bytes + 2, block->minimum ^ NEGATIVE);
    write_five_bits(bytes + 4, block->codes);
}

UNPACK(q8_0) {
    block->scale = read_u16(bytes);
    for (int i = 0; i < 32; i++) block->codes[i] = bytes[2 + i] ^ 0x80;
}

PACK(q8_0) {
    write_u16(bytes, block->scale);
    for (int i = 0; i < 32; i++) bytes[2 + i] = block->codes[i] ^ 0x80;
}

UNPACK(mxfp4) {
    block->inner[0][0] = (int8_t)bytes[0];
    read_plane(bytes + 1, 16, 4, 0, block->codes);
}

PACK(mxfp4) {
    bytes[0] = (uint8_t)block->inner[0][0];
    write_plane(bytes + 1, 16, 4, 0, block->codes);
}

UNPACK(nvfp4) {
    for (int half = 0; half < 4; half++) {
        block->inner[half / 2][half % 2] = (int8_t)(bytes[half] == 0x7F ? 0 : bytes[half] & 0x7F);
        read_plane(bytes + 4 + 8 * half, 8, 4, 0, block->codes + 16 * half);
    }
}
