/* What the Vulkan back end hands to the shaders. Both compilers read this file; each defines Address and uint. */
#ifndef PI_INTERFACE_H
#define PI_INTERFACE_H

/* A matrix is stored in tiles of TILE_ROWS rows, so that neighbouring threads read neighbouring rows.
 * A float tile is uvec4 [group][bits / 4][row]. A quantized tile has three planes, over units of four groups:
 *   codes  uvec4 [unit][bits][row]   below 8 bits, a vector of nibbles for each group, then the high bits
 *   scales uvec2 [unit][row]         16 bits for each group: a half, or the two inner bytes of a PI_NESTED family
 *   outer  uint  [block][row]        PI_NESTED only: the block's scale and minimum, as halves */
#define TILE_ROWS 32
#define UNIT_GROUPS 4

/* The operand of a mat-vec is its input, times the norm's gains, in the forms that its matrices take. For each token:
 *   [group] of {32 codes in 8 bits; the scale, the codes' sum in each half, and the sum of the input's squares}
 *   [group] of 32 floats */
#define OPERAND_CODES 1
#define OPERAND_FLOATS 2
#define OPERAND_CODE_BYTES 48
#define OPERAND_GROUP_BYTES 176

/* The operand of a matrix product: a float factor for each token, then halves [token][column, padded to units]. */
#define FACTOR_BYTES 2048

/* Specialization constants. A shader uses those that concern it. */
#define SHADER_CONSTANTS(X)                                                                                            \
    X(0, THREADS)                                                                                                      \
    X(1, SUBGROUP) /* no subgroup is smaller */                                                                        \
    X(2, OP)       /* a linear's tail, or PI_OP_LINEAR for none */                                                     \
    X(3, COLUMNS)  /* of the input */                                                                                  \
    X(4, FAMILY_0)                                                                                                     \
    X(5, FAMILY_1)                                                                                                     \
    X(6, FAMILY_2)                                                                                                     \
    X(7, WIDTH_0)                                                                                                      \
    X(8, WIDTH_1)                                                                                                      \
    X(9, WIDTH_2)                                                                                                      \
    X(10, BIASES)      /* a bit for each segment */                                                                    \
    X(11, NORM)        /* whether the input is to be normalized */                                                     \
    X(12, NEXT_FORMS)  /* the forms in which to write the next mat-vec's operand */                                    \
    X(13, NEXT_NORM)   /* whether that operand has gains */                                                            \
    X(14, TOKENS)      /* for each workgroup */                                                                        \
    X(15, BLOCK_ROWS)  /* matrix rows for each workgroup */                                                            \
    X(16, DEPTH)       /* columns in shared memory at a time */                                                        \
    X(17, PART_TOKENS) /* a subgroup's part of the workgroup's results */                                              \
    X(18, PART_ROWS)                                                                                                   \
    X(19, MATRIX_M) /* the shape of a cooperative matrix product */                                                    \
    X(20, MATRIX_N)                                                                                                    \
    X(21, MATRIX_K)                                                                                                    \
    X(22, HEAD_DIM)                                                                                                    \
    X(23, HEADS)                                                                                                       \
    X(24, KV_HEADS)                                                                                                    \
    X(25, BLOCK_HEADS) /* query heads for each workgroup */                                                            \
    X(26, TEAM)        /* threads that share a head: a power of two, at most SUBGROUP */                               \
    X(27, ROPE_PAIRS)                                                                                                  \
    X(28, SPLIT_HALVES)                                                                                                \
    X(29, WRITES_CACHE) /* attention also stores the token's own key and value */                                      \
    X(30, PARTIAL)      /* attention covers a span of positions, to be merged with the others */

/* Where a kernel writes the operand of the mat-vec that follows it. */
struct NextOperand {
    Address operand, gains;
};

struct Rotations {
    Address angles;
    uint stride, unused;
};

#ifdef __STDC__
typedef struct NextOperand NextOperand;
typedef struct Rotations Rotations;
#endif

/* Push constants, of at most the 128 bytes that every device takes. */

struct RowArguments {
    Address inputs[2], result, weight, rows;
    NextOperand next;
    Rotations rotations;
    uint count;
    float number; /* an epsilon or a scale */
};

struct LinearArguments {
    Address weights[3], biases[3], results[3], operand, residual;
    NextOperand next;
    uint count;
    float epsilon, scale;
    float half_gains[3]; /* powers of two that bring each matrix into the range of halves */
};

struct AttentionArguments {
    Address queries, keys, values, result, partials, rows, pages;
    NextOperand next;
    Rotations rotations;
    uint count, layer_offset, span, spans;
    float scale;
};

#endif
