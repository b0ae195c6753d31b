/* What the Vulkan back end hands to the shaders. Both compilers read this file; each defines Address and uint. */
#ifndef PI_INTERFACE_H
#define PI_INTERFACE_H

/* A matrix is stored in tiles of TILE_ROWS rows, so that neighbouring threads read neighbouring rows.
 * Each expert's matrix starts a new tile. A float tile is uvec4 [group][bits / 4][row].
 * A quantized tile has three planes, over units of four groups:
 *   codes  uvec4 [unit][bits][row]   the four groups' words of low bits, then their words of high bits
 *   scales [unit][row][group]        SCALE_BYTES each: the group's inner bytes, or else its halves
 *   outer  uint  [block][row]        PI_NESTED only: the block's scale and minimum, as halves
 * The float before the first tile is the power of two that brings the weights into the range of halves. A matrix that
 * is too large for one allocation lies in pieces of whole tiles, and before that float is each piece's address. */
#define PIECE_BEFORE(piece) (16 + 8 * (piece))
#define SCALE_BYTES(family) (PI_INNER_BYTES(family) != 0 ? PI_INNER_BYTES(family) : PI_OUTER_BYTES(family))
#define UNIT_BYTES(family) (((family) & PI_BITS) * 16 + SCALE_BYTES(family) * 4 + (((family) & PI_NESTED) != 0 ? 2 : 0))
#define TILE_ROWS 32
#define UNIT_GROUPS 4

/* The operand of a mat-vec is its input, times the norm's gains, in the forms that its matrices take. For each token:
 *   [group] of {32 codes in 8 bits; the scale, the codes' sum in each half, and the sum of the input's squares}
 *   [group] of 32 floats */
#define OPERAND_CODES 1
#define OPERAND_FLOATS 2
#define OPERAND_CODE_BYTES 48
#define OPERAND_GROUP_BYTES 176

/* The operand of a matrix product: a float factor for each token, then each token's halves, padded to whole units.
 * A unit has quad 0 of its four groups, then quad 1, and so on: the four even pairs, then the four odd ones. */
#define FACTOR_BYTES 32768

/* Slots sorted by expert, for a matrix product: uvec4 {expert, first place, slots, 0} for each workgroup's share, and
 * from this byte on, the slot at each place. */
#define ORDER_AT 32768

/* For a matrix product in slices: a counter for each block of results, which is zero between products, and from this
 * byte on, the slices' sums. */
#define SLICE_SUMS_AT 4096

#define NORM_PLAIN 1
#define NORM_WITH_GAINS 2

/* Specialization constants. A shader uses those that concern it. Those named _BITS hold a float. */
#define SHADER_CONSTANTS(X)                                                                                            \
    X(0, THREADS)                                                                                                      \
    X(1, SUBGROUP) /* no subgroup is smaller */                                                                        \
    X(2, OP)                                                                                                           \
    X(3, TAIL) /* the op that is fused behind, or 0 */                                                                 \
    X(4, ACTIVATION)                                                                                                   \
    X(5, EPSILON_BITS)                                                                                                 \
    X(6, SCALE_BITS)                                                                                                   \
    X(7, CAP_BITS)                                                                                                     \
    X(8, COLUMNS) /* of a row of the input, or of the result if the op has no matrix */                                \
    X(9, FAMILY_0)                                                                                                     \
    X(10, FAMILY_1)                                                                                                    \
    X(11, FAMILY_2)                                                                                                    \
    X(12, WIDTH_0) /* a matrix's rows; in other ops, an input's columns */                                             \
    X(13, WIDTH_1)                                                                                                     \
    X(14, WIDTH_2)                                                                                                     \
    X(15, BIASES)     /* a bit for each segment */                                                                     \
    X(16, NORM)       /* how the input is normalized; for attention, a bit for each input */                           \
    X(17, GAINS)      /* how many the op's own vector has, or 0 */                                                     \
    X(18, NEXT_FORMS) /* the forms in which to write the next mat-vec's operand */                                     \
    X(19, NEXT_NORM)                                                                                                   \
    X(20, EXPERTS)   /* or 0 */                                                                                        \
    X(21, SLOTS)     /* experts for each token */                                                                      \
    X(22, SHARING)   /* slots for each row of the input */                                                             \
    X(23, TOKENS)    /* for each workgroup */                                                                          \
    X(24, DEPTH)     /* columns, positions or taps that are held at a time */                                          \
    X(25, PART_ROWS) /* matrix rows for each subgroup */                                                               \
    X(26, QUARTETS)  /* the layout of a cooperative matrix is known: see matrices.glsl */                              \
    X(27, MATRIX_M)  /* the shape of a cooperative matrix product */                                                   \
    X(28, MATRIX_N)                                                                                                    \
    X(29, MATRIX_K)                                                                                                    \
    X(30, HEAD_DIM)                                                                                                    \
    X(31, HEADS)                                                                                                       \
    X(32, KV_HEADS)                                                                                                    \
    X(33, BLOCK_HEADS) /* query heads for each workgroup */                                                            \
    X(34, TEAM)        /* threads that share a head, a power of two up to SUBGROUP */                                  \
    X(35, WINDOW)                                                                                                      \
    X(36, ROTATIONS) /* pairs of floats for each token in the step's table */                                          \
    X(37, ROPE_PAIRS)                                                                                                  \
    X(38, SPLIT_HALVES)                                                                                                \
    X(39, WRITES_CACHE) /* attention also stores the token's own key and value */                                      \
    X(40, FORMS)        /* the one form of its operand that a mat-vec keeps in shared memory, or 0 */                  \
    X(41, ALONE)        /* the step has one row */                                                                     \
    X(42, PARTIAL)      /* this is the first of two passes, such as attention over a span of positions */              \
    X(43, PIECE_BYTES)  /* the most in a piece, if a matrix has several; or 0 */

/* Where a kernel writes the operand of the mat-vec that follows it. */
struct NextOperand {
    Address operand, gains;
};

#ifdef __STDC__
typedef struct NextOperand NextOperand;
#endif

/* Push constants fill the 128 bytes that every device takes: one of the structures below and, at PART_AT, the first
 * workgroup of the dispatch as {x, y + PART_Z * z}. */
#define PART_AT 120
#define PART_Z 0x100000

struct RowArguments {
    Address inputs[3], result, weight, rows, rotations;
    NextOperand next;
    uint count, first;
    float scale, tail_scale;
};

struct LinearArguments {
    Address weights[3], biases[3], results[3], operand;
    Address second;   /* the residual, or the routes */
    NextOperand next; /* for a matrix product, the sorted slots and the slices' sums instead */
    uint count;
    float scales[3];
};

struct AttentionArguments {
    Address inputs[3], gains[2], sinks, result, partials, rows, pages, rotations;
    NextOperand next;
    uint count, layer_offset, span;
    uint spans; /* of positions; on the matrix units, of queries */
};

struct RecurrentArguments {
    Address inputs[3], weight, bias, result, rows, runs, pages;
    uint layer_offset, unused;
};

#endif
