/* Numbers that the C code and the shaders share. Both compilers read this file. */
#ifndef PI_CONSTANTS_H
#define PI_CONSTANTS_H

#define PI_GROUP 32         /* weights that meet one scale of the quantized activations */
#define PI_NESTED_BLOCK 256 /* weights in a block of a PI_NESTED family */
#define PI_PAGE_TOKENS 256  /* positions in a page of the KV cache */
#define PI_MAX_EXPERTS 1024
#define PI_MAX_CHOSEN 16  /* experts for a token */
#define PI_SIEVE_BLOCK 32 /* logits; see pi_step.sieved */
#define PI_SIEVE_TOP 64
#define PI_MAX_TAPS 8 /* of a convolution */

/* A sequence's pages: KV for layers that see all positions, KV for those with a window, and one of recurrent state. */
#define PI_PAGE_FULL 0
#define PI_PAGE_WINDOW 1
#define PI_PAGE_STATE 2
#define PI_PAGE_KINDS 3

/* A family of weight formats is a bit width plus these flags. Unless they say otherwise, a group has one 16-bit scale
 * and its middle code is zero. */
#define PI_BITS 63
#define PI_FLOAT 64         /* plain floats, with no codes or scales */
#define PI_BRAIN 128        /* bfloat16 */
#define PI_NESTED 256       /* each group has an 8-bit scale under the block's 16-bit one */
#define PI_MINIMUM 512      /* codes count up from a minimum */
#define PI_HALF_GROUPS 1024 /* a scale for each 16 weights; with a minimum, the two share a byte */
#define PI_POWER 2048       /* the scale is a byte: a power of two (E8M0) */
#define PI_MINIFLOAT 4096   /* the scale is a byte: a float (E4M3) */
#define PI_TABLE 8192       /* times a number from 1: codes index that table */

// clang-format off
#define PI_TABLES {                                                                                                    \
    -127, -104, -83, -65, -49, -35, -22, -10,   1,  13,  25,  38,  53,  69,  89, 113, /* 1: IQ4 */                     \
       0,    1,   2,   3,   4,   6,   8,  12,   0,  -1,  -2,  -3,  -4,  -6,  -8, -12, /* 2: FP4, doubled */            \
      -9,   -1,   7,   0,  -7,   1,   9,   0,   0,   0,   0,   0,   0,   0,   0,   0, /* 3: IQ1 */                     \
       8,   25,  43,   0,  -8, -25, -43,   0,   0,   0,   0,   0,   0,   0,   0,   0, /* 4: IQ2 */                     \
       4,   12,  20,  28,  36,  44,  52,  62,  -4, -12, -20, -28, -36, -44, -52, -62, /* 5: IQ3_XXS */                 \
       1,    3,   5,   7,   9,  11,  13,  15,  -1,  -3,  -5,  -7,  -9, -11, -13, -15  /* 6: IQ3_S */                   \
}
#define PI_TABLE_BITS {8, 5, 5, 7, 7, 5} /* that hold each table's values, with their sign */
#define PI_TABLE_UNITS {1.0, 1.0, 0.125, 0.125, 0.25, 1.0} /* what a nested block's scale is multiplied by */
// clang-format on

/* Codes are packed as a plane of low bits and, for 3, 5 and 6 bits, a plane of high ones. */
#define PI_LOW_BITS(family) (((family) & PI_BITS) == 8 ? 8 : ((family) & PI_BITS) < 4 ? 2 : 4)
/* The bytes of scales that each block has, and that each of its groups has. */
#define PI_OUTER_BYTES(family) (((family) & (PI_POWER | PI_MINIFLOAT)) != 0 ? 0 : ((family) & PI_MINIMUM) != 0 ? 4 : 2)
#define PI_INNER_BYTES(family)                                                                                         \
    (((family) & (PI_NESTED | PI_POWER | PI_MINIFLOAT)) == 0 ? 0                                                       \
     : ((family) & (PI_HALF_GROUPS | PI_MINIMUM)) != 0       ? 2                                                       \
                                                             : 1)
/* The code that stands for zero. A table's values count as codes of 8 bits. */
#define PI_ZERO_CODE(family)                                                                                           \
    ((family) >= PI_TABLE ? 128 : ((family) & PI_MINIMUM) != 0 ? 0 : 1 << (((family) & PI_BITS) - 1))

/* PI_OP_KEEP_ROWS is made by the plan, and is never part of a graph. */
#define PI_OPS(X)                                                                                                      \
    X(0, PI_OP_EMBED)                                                                                                  \
    X(1, PI_OP_NORM)                                                                                                   \
    X(2, PI_OP_LINEAR)                                                                                                 \
    X(3, PI_OP_ROPE)                                                                                                   \
    X(4, PI_OP_ATTENTION)                                                                                              \
    X(5, PI_OP_GLU)                                                                                                    \
    X(6, PI_OP_ADD)                                                                                                    \
    X(7, PI_OP_SCALE)                                                                                                  \
    X(8, PI_OP_SLICE)                                                                                                  \
    X(9, PI_OP_ROUTE)                                                                                                  \
    X(10, PI_OP_EXPERTS)                                                                                               \
    X(11, PI_OP_MIX)                                                                                                   \
    X(12, PI_OP_CONV)                                                                                                  \
    X(13, PI_OP_DELTA)                                                                                                 \
    X(14, PI_OP_KEEP_ROWS)

/* A gated unit's activation, in the order of pyinfer.graph.ACTIVATIONS. */
#define PI_SILU 0
#define PI_GELU 1
#define PI_CLAMPED_SILU 2
#define PI_SIGMOID 3

#endif
