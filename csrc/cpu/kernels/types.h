/* Vectors of LANES 32-bit items. A tier defines LANES, and the tokens in a tile as TILE_TOKENS and, for unpacked
 * weights, OPEN_TOKENS. It includes this file, and then supplies:
 *
 *   vf   multiply_add(vf a, vf b, vf c)        a * b + c
 *   vf   load_halves(const void *)             LANES half-precision floats
 *   vi   load_shorts(const void *)             LANES unsigned 16-bit integers
 *   vi   load_bytes(const void *)              LANES signed bytes
 *   void store_halves(void *, vf)
 *   void store_bytes(void *, vi)               from values between -127 and 127
 *   vu   look_up(const int8_t *table, vu codes)   for each byte, its entry in a table of 16
 *   vi   dot_begin(int bits, vi start)         opens a sum over at most one group of codes with `bits` bits
 *   vi   dot_add(int bits, vi sum, vu codes, vi x)   adds, in each lane, four unsigned codes times four signed bytes
 *   vi   dot_end(int bits, vi sum, vi start)   `start` plus all the products
 *
 * `start` is what takes the zero code out of the sum, so a tier that takes it out itself may ignore it.
 * A tier whose sums can't hold a whole group says how many quads they can, as QUADS_IN_A_SUM(bits).
 * A tier that defines MULTIPLIES_SHORTS also supplies:
 *
 *   vi   pairs_add(vi sum, vi a, vi b)         adds, in each lane, two products of signed 16-bit integers
 *
 * A tier that defines HAS_MATRIX_UNIT as 1 supplies these. The unit holds two sets of results, 0 and 1.
 *
 *   void unit_open(int columns)                readies it for products over that many columns
 *   void unit_multiply(unsigned set, const vu *codes, const void *x, size_t stride)
 *                                              signed codes[quad][2] times OPEN_TOKENS rows of signed bytes
 *   void unit_store(unsigned set, vi dots[OPEN_TOKENS][2])
 *   void unit_close(void) */
#pragma once

#include "cpu/tier.h"
#include "half.h"

#define HALVING(distance) _Pragma("GCC unroll 16") for (int distance = LANES / 2; distance; (distance) /= 2)
#define PANEL_ROWS (2 * LANES)
#ifndef QUADS_IN_A_SUM
#define QUADS_IN_A_SUM(bits) 8
#endif
#ifndef HAS_MATRIX_UNIT
#define HAS_MATRIX_UNIT 0
#endif

typedef uint8_t vb __attribute__((vector_size(4 * LANES)));
typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef vf tile_row[2]; /* one token's PANEL_ROWS results */
