/* Chooses the scales and codes with the least squared error, for any family. Formats only pack the result.
 *
 * A part is the 16 or 32 weights under one scale. Each tries a few steps around the one that just spans it, and refits
 * the step by least squares. A nested block then rounds its parts' steps to integers, and tries their neighbours. */
#include <float.h>
#include <math.h>

#include "half.h"
#include "layouts.h"

#define LARGEST_HALF 65504.0F
#define ROUNDER 0x1.8p23F
#define INLINE static inline __attribute__((always_inline))

typedef float floats __attribute__((vector_size(16)));
typedef int32_t masks __attribute__((vector_size(16)));

/* weight = step * level - minimum */
typedef struct {
    float step, minimum;
} grid;

typedef struct {
    int family, size;
    float lowest, highest; /* levels */
    int inner_lowest, inner_highest;
    const struct table_index *table;
} quantizer;

/* A table's nearest level, and its code, for each half unit from -128 up. All its midpoints lie on half units. */
typedef struct table_index {
    float levels[512];
    uint8_t codes[512];
} table_index;

/* Sums over a part's levels l and weights w, from which any grid's error follows. */
typedef struct {
    float l, ll, lw, error;
} sums;

#ifdef __SSE2__
INLINE floats larger(floats a, floats b) { return __builtin_ia32_maxps(a, b); }
INLINE floats smaller(floats a, floats b) { return __builtin_ia32_minps(a, b); }
#else
INLINE floats larger(floats a, floats b) { return (floats)(((masks)a & (a > b)) | ((masks)b & ~(a > b))); }
INLINE floats smaller(floats a, floats b) { return -larger(-a, -b); }
#endif

INLINE floats clamp(floats x, float lowest, float highest) {
    return smaller(larger(x, lowest - (floats){0}), highest - (floats){0});
}

INLINE float total(floats x) { return x[0] + x[2] + (x[1] + x[3]); }

INLINE masks table_places(floats x) { return __builtin_convertvector(clamp(x, -128, 127) * 2 + 256, masks); }

INLINE floats nearest_levels(const quantizer *q, floats x) {
    if (q->family < PI_TABLE) return clamp(x, q->lowest, q->highest) + ROUNDER - ROUNDER;
    masks at = table_places(x);
    return (floats){q->table->levels[at[0]], q->table->levels[at[1]], q->table->levels[at[2]], q->table->levels[at[3]]};
}

static float inverse_of(float step) { return fabsf(step) > FLT_MIN ? 1 / step : 0; }

INLINE sums round_to(const quantizer *q, const floats *weights, grid g) {
    floats l = {0}, ll = {0}, lw = {0}, error = {0};
    float inverse = inverse_of(g.step);
    for (int i = 0; i < q->size / 4; i++) {
        floats raised = weights[i] + g.minimum, levels = nearest_levels(q, raised * inverse),
               miss = levels * g.step - raised;
        l += levels;
        ll += levels * levels;
        lw += levels * weights[i];
        error += miss * miss;
    }
    return (sums){total(l), total(ll), total(lw), total(error)};
}

INLINE void write_codes(const quantizer *q, const floats *weights, grid g, uint8_t *codes) {
    float inverse = inverse_of(g.step);
    int zero = PI_ZERO_CODE(q->family);
    int32_t wide[PI_GROUP] = {0};
    for (int i = 0; i < q->size / 4; i++) {
        floats x = (weights[i] + g.minimum) * inverse;
        masks at = q->family < PI_TABLE ? __builtin_convertvector(nearest_levels(q, x), masks) + zero : table_places(x);
        memcpy(wide + 4 * i, &at, sizeof at);
    }
    for (int i = 0; q->family >= PI_TABLE && i < q->size; i++) wide[i] = q->table->codes[wide[i]];
    for (int first = 0; first < q->size; first += 16)
        for (int i = first; i < first + 16; i++) codes[i] = (uint8_t)wide[i];
}

typedef struct {
    grid best;
    float error;
} search;

/* Rounds to `trial`, fits the grid to those levels, and keeps the fit if it is the best so far. */
INLINE void try_grid(const quantizer *q, const floats *weights, float sum, grid trial, search *found) {
    sums s = round_to(q, weights, trial);
    float count = (float)q->size, spread = count * s.ll - s.l * s.l;
    grid fit = s.ll > 0 ? (grid){s.lw / s.ll, 0} : trial;
    if (q->family & PI_MINIMUM) {
        float step = spread > 0 ? (count * s.lw - s.l * sum) / spread : trial.step,
              minimum = (step * s.l - sum) / count;
        if (minimum >= 0 || !(q->family & PI_NESTED)) fit = (grid){step, minimum}; /* inner minimums are unsigned */
    }
    /* At the optimum, the error has fallen by the square of the move. */
    float step_move = trial.step - fit.step, minimum_move = trial.minimum - fit.minimum;
    float error = s.error - (step_move * step_move * s.ll - 2 * step_move * minimum_move * s.l +
                             minimum_move * minimum_move * count);
    if (error < found->error) *found = (search){fit, error};
}

typedef struct {
    float low, high, extreme, sum;
} span;

INLINE span span_of(const quantizer *q, const floats *weights) {
    floats lows = weights[0], highs = weights[0], totals = {0};
    for (int i = 0; i < q->size / 4; i++) {
        lows = smaller(lows, weights[i]);
        highs = larger(highs, weights[i]);
        totals += weights[i];
    }
    float low = PI_MIN(PI_MIN(lows[0], lows[1]), PI_MIN(lows[2], lows[3]));
    float high = PI_MAX(PI_MAX(highs[0], highs[1]), PI_MAX(highs[2], highs[3]));
    return (span){low, high, copysignf(PI_MAX(high, -low), high + low), total(totals)}; /* a branch would mispredict */
}

INLINE grid fit_part(const quantizer *q, const floats *weights) {
    span all = span_of(q, weights);
    float low = all.low, high = all.high, extreme = all.extreme, sum = all.sum;
    if (q->family & PI_NESTED && low > 0) low = 0;
    search found = {{0, 0}, INFINITY};
    if (q->family & PI_POWER) return (grid){fabsf(extreme) / q->highest, 0};
    if (q->family & PI_MINIMUM) {
        int reach = q->family & PI_NESTED ? 2 : 0;
        for (int below = -reach / 2; below <= reach; below++) { /* each end may lie a little off the last level */
            for (int above = -reach / 2; above <= reach; above++) {
                float step = (high - low) / (q->highest + 0.25F * (float)(below + above));
                try_grid(q, weights, sum, (grid){step, -low - 0.25F * (float)below * step}, &found);
            }
        }
    } else if (q->family >= PI_TABLE) {
        for (int i = -3; i <= 4; i++)
            try_grid(q, weights, sum, (grid){extreme / (q->lowest - 3.0F * (float)i), 0}, &found);
        for (int i = -1; i <= 2; i++)
            try_grid(q, weights, sum, (grid){extreme / (q->highest + 4.0F * (float)i), 0}, &found);
    } else {
        for (int i = -6; i <= 3; i++)
            try_grid(q, weights, sum, (grid){extreme / (q->lowest - 0.25F * (float)i), 0}, &found);
    }
    return found.best;
}

INLINE bool to_half(float x, uint16_t *half) {
    *half = pi_float_to_half(fabsf(x) <= LARGEST_HALF ? x : 0);
    return fabsf(x) <= LARGEST_HALF;
}

static void set_inner(const quantizer *q, pi_block *block, int part, int scale, int minimum) {
    if (q->size == PI_GROUP) {
        block->inner[part][0] = (int8_t)scale;
        block->inner[part][1] = (int8_t)minimum;
    } else {
        block->inner[part / 2][part % 2] = (int8_t)(q->family & PI_MINIMUM ? scale | minimum << 4 : scale);
    }
}

static int nearest_inner(const quantizer *q, float value, float unit) {
    return (int)(PI_MIN(PI_MAX(value * inverse_of(unit), (float)q->inner_lowest), (float)q->inner_highest) + ROUNDER -
                 ROUNDER);
}

static bool nest(const quantizer *q, const floats *weights, pi_block *block) {
    int parts = PI_NESTED_BLOCK / q->size, vectors = q->size / 4;
    grid fits[16], most = {0, 0};
    for (int p = 0; p < parts; p++) {
        fits[p] = fit_part(q, weights + p * vectors);
        if (fabsf(fits[p].step) > fabsf(most.step)) most.step = fits[p].step;
        most.minimum = PI_MAX(most.minimum, fits[p].minimum);
    }
    if (!to_half(most.step / (float)(q->inner_lowest ? q->inner_lowest : q->inner_highest), &block->scale) ||
        !to_half(most.minimum / (float)q->inner_highest, &block->minimum))
        return false;
    grid unit = {pi_half_to_float(block->scale), pi_half_to_float(block->minimum)};
    for (int p = 0; p < parts; p++) {
        int scale = nearest_inner(q, fits[p].step, unit.step),
            minimum = nearest_inner(q, fits[p].minimum, unit.minimum);
        int reach = q->family & PI_MINIMUM ? 1 : 0;
        float least = INFINITY;
        set_inner(q, block, p, scale, minimum);
        for (int s = PI_MAX(scale - 1, q->inner_lowest); s <= PI_MIN(scale + 1, q->inner_highest); s++) {
            for (int m = PI_MAX(minimum - reach, 0); m <= PI_MIN(minimum + reach, q->inner_highest); m++) {
                float error =
                    round_to(q, weights + p * vectors, (grid){unit.step * (float)s, unit.minimum * (float)m}).error;
                if (error < least) set_inner(q, block, p, s, m);
                least = PI_MIN(least, error);
            }
        }
    }
    return true;
}

/* The first power of two that spans the weights, or the one below it if clipping costs less. */
static void choose_power(const quantizer *q, const floats *weights, pi_block *block) {
    int exponent = (int)PI_MIN(PI_MAX(pi_float_bits(fit_part(q, weights).step) >> 23, 2), 251);
    float below = pi_bits_float((uint32_t)exponent << 23);
    bool clips = round_to(q, weights, (grid){below, 0}).error < round_to(q, weights, (grid){2 * below, 0}).error;
    block->inner[0][0] = (int8_t)(exponent + (clips ? 1 : 2));
}

/* With one scale and no minimum, a search gains next to nothing: round once, and fit the step to the levels. */
INLINE bool quantize_simply(const quantizer *q, const pi_format *format, const floats *weights, uint8_t *out) {
    grid spanning = {span_of(q, weights).extreme / q->lowest, 0};
    sums s = round_to(q, weights, spanning);
    pi_block block;
    write_codes(q, weights, spanning, block.codes);
    if (!to_half(s.ll > 0 ? s.lw / s.ll : 0, &block.scale)) return false;
    format->pack(&block, out);
    return true;
}

INLINE bool quantize_block(const quantizer *q, const pi_format *format, const float *source, uint8_t *out) {
    floats weights[PI_NESTED_BLOCK / 4];
    int count = q->family & PI_NESTED ? PI_NESTED_BLOCK : PI_GROUP;
    memcpy(weights, source, (size_t)count * sizeof *source);
    if (q->family == (q->family & PI_BITS)) return quantize_simply(q, format, weights, out);
    pi_block block = {0};
    if (q->family & PI_NESTED) {
        if (!nest(q, weights, &block)) return false;
    } else if (q->family & PI_POWER) {
        choose_power(q, weights, &block);
    } else {
        grid fit = fit_part(q, weights);
        if (!to_half(fit.step, &block.scale) || !to_half(fit.minimum, &block.minimum)) return false;
    }
    for (int first = 0; first < count; first += q->size) {
        grid stored;
        pi_block_scales(q->family, &block, first, &stored.step, &stored.minimum);
        write_codes(q, weights + first / 4, stored, block.codes + first);
    }
    format->pack(&block, out);
    return true;
}

static void index_table(quantizer *q, table_index *index) {
    q->table = index;
    const int8_t *table = pi_table_of(q->family);
    q->lowest = q->highest = 0;
    for (int code = 0; code < 16; code++) {
        q->lowest = PI_MIN(q->lowest, (float)table[code]);
        q->highest = PI_MAX(q->highest, (float)table[code]);
    }
    for (int at = 0; at < 512; at++) {
        float x = (float)(at - 256) / 2 + 0.25F;
        uint8_t best = 0;
        for (uint8_t code = 1; code < 16; code++)
            if (fabsf((float)table[code] - x) < fabsf((float)table[best] - x)) best = code;
        index->codes[at] = best;
        index->levels[at] = table[best];
    }
}

static void round_floats(int family, const float *weights, int count, uint8_t *out) {
    if (family == PI_F32) memcpy(out, weights, (size_t)count * sizeof *weights);
    for (int i = 0; family == PI_F16 && i < count; i++) write_u16(out + 2 * i, pi_float_to_half(weights[i]));
    for (int i = 0; family == PI_BF16 && i < count; i++) {
        uint32_t bits = pi_float_bits(weights[i]);
        write_u16(out + 2 * i, (int)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16));
    }
}

INLINE bool quantize_blocks(int family, const pi_format *format, const float *weights, int count, uint8_t *out) {
    int bits = family & PI_BITS, zero = PI_ZERO_CODE(family);
    int inner_bits = bits == 2   ? 4
                     : bits == 6 ? 8
                                 : 6,
        inner_lowest = family & PI_MINIMUM ? 0 : -(1 << (inner_bits - 1));
    quantizer q = {.family = family,
                   .size = family & PI_HALF_GROUPS ? 16 : PI_GROUP,
                   .lowest = (float)(bits == 8 ? -127 : -zero), /* other engines' kernels can't take -128 */
                   .highest = (float)((1 << bits) - 1 - zero),
                   .inner_lowest = inner_lowest,
                   .inner_highest = inner_lowest + (1 << inner_bits) - 1};
    table_index index;
    if (family >= PI_TABLE) index_table(&q, &index);
    for (int i = 0; i < count; i += format->block_weights, out += format->block_bytes)
        if (!quantize_block(&q, format, weights + i, out)) return false;
    return true;
}

bool pi_quantize_row(const pi_format *format, const float *weights, int count, uint8_t *out) {
    int family = format->family;
    /* For codes, the limit keeps the sums of squares finite. */
    float limit = family == PI_F16    ? LARGEST_HALF
                  : family == PI_F32  ? FLT_MAX
                  : family == PI_BF16 ? 0x1.FEp127F
                                      : 1e15F;
    int in_range = -1;
    for (int i = 0; i < count; i++) in_range &= -(fabsf(weights[i]) <= limit);
    if (!in_range) return false;
    if (family & PI_FLOAT) {
        round_floats(family, weights, count, out);
        return true;
    }
    /* With so little work in each block, these gain much from code of their own. */
    if (family == PI_FLAT_4) return quantize_blocks(PI_FLAT_4, format, weights, count, out);
    if (family == PI_FLAT_5) return quantize_blocks(PI_FLAT_5, format, weights, count, out);
    if (family == PI_FLAT_8) return quantize_blocks(PI_FLAT_8, format, weights, count, out);
    return quantize_blocks(family, format, weights, count, out);
}
