/* Portable conversions between float32, its bits, and IEEE half precision. */
#pragma once

#include <stdint.h>
#include <string.h>

#define PI_INFINITY_BITS 0x7F800000U

static inline uint32_t pi_float_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

static inline float pi_bits_float(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* Magnitudes order as their bits do, and NaN sorts above infinity: an integer maximum loses neither. */
static inline uint32_t pi_magnitude_bits(float x) { return pi_float_bits(x) & 0x7FFFFFFFU; }

/* Without branches, so that loops over it are vectorized. */
static inline float pi_half_to_float(uint16_t half) {
    int32_t rest = half & 0x7FFF, is_subnormal = -(rest < 0x0400);
    uint32_t normal = ((uint32_t)rest << 13) + (112U << 23), subnormal = pi_float_bits((float)rest * 0x1p-24F);
    uint32_t magnitude = (subnormal & (uint32_t)is_subnormal) | (normal & ~(uint32_t)is_subnormal);
    return pi_bits_float((uint32_t)(half & 0x8000) << 16 | magnitude |
                         (-(uint32_t)(rest >= 0x7C00) & PI_INFINITY_BITS));
}

/* Rounds to nearest even. `x` must lie within the range of a half. */
static inline uint16_t pi_float_to_half(float x) {
    uint32_t sign = pi_float_bits(x) >> 16 & 0x8000, rest = pi_magnitude_bits(x);
    if (rest < 113U << 23) return (uint16_t)(sign | (pi_float_bits(pi_bits_float(rest) + 0.5F) & 0x7FF));
    return (uint16_t)(sign | (rest - (112U << 23) + 0xFFF + (rest >> 13 & 1)) >> 13);
}
