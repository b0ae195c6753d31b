/* Numbers that the C code and the shaders share. Both compilers read this file. */
#ifndef PI_CONSTANTS_H
#define PI_CONSTANTS_H

#define PI_GROUP 32         /* weights that meet one scale of the quantized activations */
#define PI_NESTED_BLOCK 256 /* weights in a block of a PI_NESTED family */
#define PI_PAGE_TOKENS 256  /* positions in a page of the KV cache */

/* A family of weight formats is a bit width plus these flags. */
#define PI_BITS 63
#define PI_FLOAT 64         /* plain floats, with no codes or scales */
#define PI_BRAIN 128        /* bfloat16 */
#define PI_NESTED 256       /* each group has an 8-bit scale under the block's 16-bit one */
#define PI_MINIMUM 512      /* codes count up from a minimum; otherwise the middle code is zero */
#define PI_HALF_GROUPS 1024 /* a scale for each 16 weights, not 32 */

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
    X(8, PI_OP_KEEP_ROWS)

#endif
