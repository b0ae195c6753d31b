/* Formats that look four or eight magnitudes up at once in a grid. A block has 32 octets of eight weights.
 * Unpacked, a code is a place in the family's table, and its top bit is the sign (for IQ1, the side of the offset). */
#include "layouts.h"

static uint8_t iq1[2048][8], iq2_xxs[256][8], iq2_xs[512][8], iq2_s[1024][8], iq3_xxs[256][4], iq3_s[512][4];

bool pi_set_grid(const char *format, const uint8_t *grid, size_t size) {
    static const struct {
        const char *format;
        void *grid;
        size_t size;
    } grids[] = {{"IQ1_S", iq1, sizeof iq1},           {"IQ2_XXS", iq2_xxs, sizeof iq2_xxs},
                 {"IQ2_XS", iq2_xs, sizeof iq2_xs},    {"IQ2_S", iq2_s, sizeof iq2_s},
                 {"IQ3_XXS", iq3_xxs, sizeof iq3_xxs}, {"IQ3_S", iq3_s, sizeof iq3_s}};
    for (int g = 0; g < PI_COUNT(grids); g++) {
        if (strcmp(grids[g].format, format) != 0 || grids[g].size != size) continue;
        for (size_t i = 0; i < size; i++) ((uint8_t *)grids[g].grid)[i] = grid[i] & 7;
        return true;
    }
    return false;
}

static void set_octet(pi_block *block, int octet, const uint8_t *first, const uint8_t *second, unsigned signs,
                      int sign_bit) {
    uint8_t *codes = block->codes + 8 * octet;
    memcpy(codes, first, 4);
    memcpy(codes + 4, second, 4);
    for (int i = 0; i < 8; i++) codes[i] |= (signs >> i & 1) << sign_bit;
}

static void set_whole_octet(pi_block *block, int octet, const uint8_t *entry, unsigned signs, int scale) {
    set_octet(block, octet, entry, entry + 4, signs, 2);
    block->inner[octet / 4][octet / 2 % 2] = (int8_t)(2 * scale + 1);
}

/* Seven signs are stored, and the eighth makes the number of negative ones even. */
static unsigned with_parity(uint32_t signs) { return (signs & 127) | (unsigned)__builtin_parity(signs & 127) << 7; }

static int nibble(const uint8_t *bytes, int index) { return bytes[index / 2] >> index % 2 * 4 & 15; }

UNPACK(iq1_s) {
    block->scale = read_u16(bytes);
    for (int octet = 0; octet < 32; octet++) {
        int extra = read_u16(bytes + 34 + octet / 4 * 2), index = bytes[2 + octet] | (extra >> octet % 4 * 3 & 7) << 8;
        set_whole_octet(block, octet, iq1[index], extra >> 15 ? 0 : 255, extra >> 12 & 7);
    }
}

UNPACK(iq1_m) {
    block->scale = 0;
    for (int i = 0; i < 4; i++) block->scale |= (uint16_t)(nibble(bytes + 48, 4 * i + 3) << 4 * i);
    for (int octet = 0; octet < 32; octet++) {
        int extra = nibble(bytes + 32, octet), scale = read_u16(bytes + 48 + octet / 8 * 2) >> octet / 2 % 4 * 3 & 7;
        set_whole_octet(block, octet, iq1[bytes[octet] | (extra & 7) << 8], extra >> 3 ? 0 : 255, scale);
    }
}

UNPACK(iq2_xxs) {
    block->scale = read_u16(bytes);
    for (int octet = 0; octet < 32; octet++) {
        const uint8_t *group = bytes + 2 + octet / 4 * 8;
        set_whole_octet(block, octet, iq2_xxs[group[octet % 4]], with_parity(read_u32(group + 4) >> octet % 4 * 7),
                        group[7] >> 4);
    }
}

UNPACK(iq2_xs) {
    block->scale = read_u16(bytes);
    for (int octet = 0; octet < 32; octet++) {
        uint32_t fields = read_u16(bytes + 2 + 2 * octet);
        set_whole_octet(block, octet, iq2_xs[fields & 511], with_parity(fields >> 9), nibble(bytes + 66, octet / 2));
    }
}

UNPACK(iq2_s) {
    block->scale = read_u16(bytes);
    for (int octet = 0; octet < 32; octet++) {
        int index = bytes[2 + octet] | (bytes[66 + octet / 4] >> octet % 4 * 2 & 3) << 8;
        set_whole_octet(block, octet, iq2_s[index], bytes[34 + octet], nibble(bytes + 74, octet / 2));
    }
}

UNPACK(iq3_xxs) {
    block->scale = read_u16(bytes);
    for (int octet = 0; octet < 32; octet++) {
        uint32_t extra = read_u32(bytes + 66 + octet / 4 * 4);
        set_octet(block, octet, iq3_xxs[bytes[2 + 2 * octet]], iq3_xxs[bytes[3 + 2 * octet]],
                  with_parity(extra >> octet % 4 * 7), 3);
        block->inner[octet / 4][0] = (int8_t)(2 * (extra >> 28) + 1);
    }
}

UNPACK(iq3_s) {
    block->scale = read_u16(bytes);
    for (int octet = 0; octet < 32; octet++) {
        int high = bytes[66 + octet / 4] >> octet % 4 * 2;
        set_octet(block, octet, iq3_s[bytes[2 + 2 * octet] | (high & 1) << 8],
                  iq3_s[bytes[3 + 2 * octet] | (high & 2) << 7], bytes[74 + octet], 3);
        block->inner[octet / 4][0] = (int8_t)(2 * nibble(bytes + 106, octet / 4) + 1);
    }
}
