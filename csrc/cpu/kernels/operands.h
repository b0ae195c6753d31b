/* Turns floats into the integers that the matrix kernel multiplies. */
#pragma once

#define SMALLEST 1e-35F /* below which values count as zero */

static void quantize_group(const float *x, pi_cpu_group *group) {
    uint32_t bits = largest_magnitude(x, PI_GROUP);
    bool finite = bits < PI_INFINITY_BITS;
    float largest = pi_bits_float(bits), inverse = largest > SMALLEST ? 127 / largest : 0;
    vf sums[2] = {0};
    UNROLLED (v, PI_GROUP / LANES) {
        int i = v * LANES;
        vf rounded = finite ? multiply_add(load(x + i), splat(inverse), splat(ROUNDER)) : splat(ROUNDER);
        store_bytes(group->codes + i, (vi)rounded - (vi)splat(ROUNDER));
        sums[i / 16] += rounded - ROUNDER;
    }
    float first = sum_lanes(sums[0]), second = sum_lanes(sums[1]);
    group->scale = finite ? largest / 127 : NAN;
    group->sum = first + second;
    group->negated_half_sums[0] = -(int32_t)first;
    group->negated_half_sums[1] = -(int32_t)second;
    group->negated_sum = -(int32_t)group->sum;
}

/* `count` may fall short of a block. */
static void to_shorts(const float *x, int count, pi_cpu_shorts *block) {
    typedef int16_t shorts __attribute__((vector_size(2 * LANES)));
    const float length = 32760; /* rounding adds less than 7 */
    uint32_t bits = largest_magnitude(x, count);
    float largest = pi_bits_float(bits);
    if (!(largest > SMALLEST && bits < PI_INFINITY_BITS)) {
        *block = (pi_cpu_shorts){.scale = bits < PI_INFINITY_BITS ? 0 : NAN};
        return;
    }
    vf values[PI_SHORTS_BLOCK / LANES], squares = {0};
    UNROLLED (v, PI_SHORTS_BLOCK / LANES) {
        values[v] = v * LANES < count ? load_some(x + v * LANES, count - v * LANES) * (1 / largest) : splat(0);
        squares = multiply_add(values[v], values[v], squares);
    }
    float gain = length / sqrtf(sum_lanes(squares));
    UNROLLED (v, PI_SHORTS_BLOCK / LANES) {
        shorts codes = __builtin_convertvector((vi)multiply_add(values[v], splat(gain), splat(ROUNDER)), shorts);
        memcpy(block->codes + v * LANES, &codes, sizeof codes);
    }
    block->scale = largest / gain;
}

#ifdef MULTIPLIES_SHORTS
static void pack_shorts(const pi_tensor *tensor, pi_band band, pi_cpu_panel panel) {
    pi_cpu_shorts blocks[PANEL_ROWS] = {0};
    uint32_t *out[2] = {(uint32_t *)panel.strips[0], (uint32_t *)panel.strips[1]};
    for (int first = 0; first < tensor->columns; first += PI_SHORTS_BLOCK) {
        int count = PI_MIN(PI_SHORTS_BLOCK, tensor->columns - first);
        for (int row = 0; row < band.rows; row++) {
            const uint16_t *source = (const uint16_t *)pi_row_data(tensor, band.first_row + row) + first;
            uint16_t last[PI_SHORTS_BLOCK];
            if (count < PI_SHORTS_BLOCK)
                source = memcpy(memset(last, 0, sizeof last), source, (size_t)count * sizeof *source);
            vf floats[PI_SHORTS_BLOCK / LANES];
            UNROLLED (v, PI_SHORTS_BLOCK / LANES)
                floats[v] = load_weights(tensor->format->family == PI_F16 ? PI_F16 : PI_BF16, source + v * LANES);
            to_shorts((const float *)floats, PI_SHORTS_BLOCK, &blocks[row]);
        }
        for (int row = 0; row < PANEL_ROWS; row++) *out[0]++ = pi_float_bits(blocks[row].scale);
        for (int pair = 0; pair < PI_ROUND_UP(count, PI_GROUP) / 2; pair++)
            UNROLLED (v, 2)
                for (int row = v * LANES; row < (v + 1) * LANES; row++)
                    memcpy(out[v]++, blocks[row].codes + 2 * pair, sizeof **out);
    }
}
#else
#define pack_shorts NULL
#endif
