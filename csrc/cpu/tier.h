/* What the CPU back end shares with its kernels, which are compiled once for each instruction set. */
#pragma once

#include <stdatomic.h>

#include "backend.h"
#include "pool.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; (i) < (count); (i)++)

/* A group of activations in 8 bits. */
typedef struct {
    int8_t codes[PI_GROUP];
    float scale; /* NaN if any activation was not finite */
    float sum;   /* of the codes */
    int32_t negated_half_sums[2], negated_sum;
} pi_cpu_group;

/* Weights of 16 bits are held as scaled integers, where a tier multiplies those faster than floats. A block of them,
 * or of the activations that they meet, is scaled to a length just under 2^15. So no sum can overflow, and rounding
 * costs a block 1e-4 of its length: less than a half has lost already. */
enum { PI_SHORTS = 16 };
#define PI_SHORTS_BLOCK 128

typedef struct {
    int16_t codes[PI_SHORTS_BLOCK];
    float scale; /* NaN if any value was not finite */
} pi_cpu_shorts;

/* How a matrix takes its input. */
typedef enum { PI_AS_FLOATS, PI_AS_GROUPS, PI_AS_SHORTS, PI_FORMS } pi_cpu_form;

static inline pi_cpu_form pi_cpu_form_for(int family) {
    return family == PI_SHORTS ? PI_AS_SHORTS : family & PI_FLOAT ? PI_AS_FLOATS : PI_AS_GROUPS;
}

/* A panel is pi_cpu_tier.panel_rows rows of a matrix, interleaved so that a vector lane is a row. Its two vectors lie
 * in two strips, far apart, because a core reads two streams a third faster than one. Each strip holds: floats:
 * [column][row] shorts: for each block: scales[row], then [pair of columns][row]; columns are padded to whole groups
 *   codes:  for each block: scales[row], minimums[row], as far as PI_OUTER_BYTES goes;
 *           then for each of its groups: inner[PI_INNER_BYTES][row], words[bits][row]
 * except that the first has the scales of both, which keeps vectors aligned. */
typedef struct {
    uint8_t *strips[2];
} pi_cpu_panel;

/* The first strips of all panels, and then the second ones. Each expert's matrix starts a new panel. */
typedef struct {
    pi_cpu_panel start;
    size_t strip_bytes[2];
    int family;
} pi_cpu_matrix;

static inline pi_cpu_panel pi_cpu_find_panel(const pi_cpu_matrix *matrix, int index) {
    return (pi_cpu_panel){{matrix->start.strips[0] + (size_t)index * matrix->strip_bytes[0],
                           matrix->start.strips[1] + (size_t)index * matrix->strip_bytes[1]}};
}

typedef struct {
    pi_page base;
    uint8_t *data;
} pi_cpu_page;

/* One KV head's part of a page. Keys and values are F16 panels, so attention runs on the matrix kernel:
 * a key is a row, and a value is a column. Each has a float32 scale. All offsets are in bytes. */
typedef struct {
    size_t keys, values, key_scales, value_scales, size;
} pi_cpu_head_layout;

static inline pi_cpu_head_layout pi_cpu_lay_out_head(int head_dim, int panel_rows) {
    size_t column = PI_PAGE_TOKENS * sizeof(uint16_t), scales = PI_PAGE_TOKENS * sizeof(float);
    size_t values = column * (size_t)head_dim, end = values + column * (size_t)PI_ROUND_UP(head_dim, panel_rows);
    return (pi_cpu_head_layout){0, values, end, end + scales, end + 2 * scales};
}

/* Rows of prepared activations are padded, so that they don't all fall into the same cache sets. */
static inline size_t pi_cpu_row_bytes(pi_cpu_form form, int columns) {
    if (form == PI_AS_SHORTS) return (size_t)PI_CEIL_DIV(columns, PI_SHORTS_BLOCK) * sizeof(pi_cpu_shorts);
    return form == PI_AS_GROUPS ? ((size_t)columns / PI_GROUP + 1) * sizeof(pi_cpu_group)
                                : ((size_t)PI_ROUND_UP(columns, 16) + 16) * sizeof(float);
}

/* The slots sorted by expert. */
typedef struct {
    atomic_int busy_count; /* which a late thread may read while it changes */
    int32_t busy[PI_MAX_EXPERTS], starts[PI_MAX_EXPERTS + 1], order[];
} pi_cpu_sorting;

/* A stage with its memory resolved. */
typedef struct {
    const pi_stage *stage;
    float *inputs[PI_MAX_INPUTS], *outputs[PI_MAX_SEGMENTS], *members[PI_MAX_SEGMENTS];
    pi_cpu_matrix matrices[PI_MAX_SEGMENTS];
    size_t cache_offset; /* of this layer in a page */
    int rotation_width;
    uint8_t *prepared[PI_FORMS]; /* a linear's input */
    pi_cpu_sorting *sorting;
} pi_cpu_task;

static inline uint8_t *pi_cpu_page_data(const pi_cpu_task *task, const pi_step *step, int row, int page) {
    int index = step->rows[row].first_page + page * PI_PAGE_KINDS + pi_page_kind(task->stage->node);
    return ((pi_cpu_page *)step->pages[index])->data + task->cache_offset;
}

/* Every worker enters a kernel, which does all its work in loops over tasks. */
typedef void pi_cpu_kernel(const pi_cpu_task *task, const pi_step *step, int rows, const pi_worker *worker);

typedef struct {
    const char *name;
    int panel_rows;
    pi_cpu_kernel *kernels[PI_OP_COUNT];
    void (*pack_shorts)(const pi_tensor *tensor, pi_band band, pi_cpu_panel panel); /* NULL if it has no use for them */
} pi_cpu_tier;

extern const pi_cpu_tier pi_cpu_plain, pi_cpu_avx2, pi_cpu_avxvnni, pi_cpu_avx512, pi_cpu_amx, pi_cpu_neon, pi_cpu_i8mm;

/* Its panels are yet to be placed. */
pi_cpu_matrix pi_cpu_describe_matrix(const pi_tensor *tensor, const pi_cpu_tier *tier);

/* `panel` must start out zeroed, which is what pads the last one. */
void pi_cpu_pack_panel(const pi_tensor *tensor, pi_band band, const pi_cpu_tier *tier, pi_cpu_panel panel);
