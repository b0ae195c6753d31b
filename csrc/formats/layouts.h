/* How each format lays a block out in bytes. Only formats.c and the files that define these include this. */
#pragma once

#include "formats.h"

#define UNPACK(name) void pi_unpack_##name(const uint8_t *restrict bytes, pi_block *restrict block)
#define PACK(name) void pi_pack_##name(const pi_block *restrict block, uint8_t *restrict bytes)
#define BOTH(name)                                                                                                     \
    UNPACK(name);                                                                                                      \
    PACK(name)

/* flat.c */
BOTH(q4_0);
BOTH(q4_1);
BOTH(q5_0);
BOTH(q5_1);
BOTH(q8_0);
BOTH(mxfp4);
UNPACK(nvfp4);

/* nested.c */
BOTH(q2_k);
BOTH(q3_k);
BOTH(q4_k);
BOTH(q5_k);
BOTH(q6_k);
BOTH(iq4_xs);
UNPACK(tq1_0);
UNPACK(tq2_0);

/* codebooks.c */
UNPACK(iq1_s);
UNPACK(iq1_m);
UNPACK(iq2_xxs);
UNPACK(iq2_xs);
UNPACK(iq2_s);
UNPACK(iq3_xxs);
UNPACK(iq3_s);

static inline uint16_t read_u16(const uint8_t *bytes) { return (uint16_t)(bytes[0] | bytes[1] << 8); }

static inline uint32_t read_u32(const uint8_t *bytes) { return read_u16(bytes) | (uint32_t)read_u16(bytes + 2) << 16; }

static inline void write_u16(uint8_t *bytes, int value) {
    bytes[0] = (uint8_t)value;
    bytes[1] = (uint8_t)(value >> 8);
}

/* Most layouts are planes: `count` bytes hold fields of `width` bits, first every byte's lowest field, then its next.
 * A field is the part of a code from bit `shift` up. Reading at a shift of 0 starts the codes; any other adds to them.
 */
static inline __attribute__((always_inline)) void read_plane(const uint8_t *restrict bytes, int count, int width,
                                                             int shift, uint8_t *restrict codes) {
#pragma GCC unroll 8
    for (int field = 0; field < 8 / width; field++, codes += count)
        for (int i = 0; i < count; i++)
            codes[i] = (uint8_t)((shift ? codes[i] : 0) | (bytes[i] >> field * width & ((1 << width) - 1)) << shift);
}

static inline __attribute__((always_inline)) void write_plane(uint8_t *restrict bytes, int count, int width, int shift,
                                                              const uint8_t *restrict codes) {
#pragma GCC unroll 8
    for (int field = 0; field < 8 / width; field++, codes += count)
        for (int i = 0; i < count; i++)
            bytes[i] = (uint8_t)((field ? bytes[i] : 0) | (codes[i] >> shift & ((1 << width) - 1)) << field * width);
}
