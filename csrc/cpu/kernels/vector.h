/* Vector arithmetic that is the same in every tier. Nothing here turns NaN into a number. */
#pragma once

#include <float.h>
#include <math.h>

INLINE vf splat(float x) { return x - (vf){0}; }

INLINE vi splat_int(int32_t x) { return x + (vi){0}; }

INLINE vf to_floats(vi x) { return __builtin_convertvector(x, vf); }

INLINE vf blend(vi mask, vf yes, vf no) { return (vf)(((vi)yes & mask) | ((vi)no & ~mask)); }

INLINE vf load(const void *from) {
    vf x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(float *to, vf x) { memcpy(to, &x, sizeof x); }

/* These two touch no more than `count` floats; missing lanes read as zero. */
INLINE vf load_some(const float *from, int count) {
    if (count >= LANES) return load(from);
    vf x = {0};
    memcpy(&x, from, (size_t)count * sizeof *from);
    return x;
}

INLINE void store_some(float *to, vf x, int count) {
    if (count >= LANES)
        store(to, x);
    else
        memcpy(to, &x, (size_t)count * sizeof *to);
}

INLINE vi lane_numbers(void) {
    vi numbers = {0};
    UNROLLED (i, LANES) numbers[i] = i;
    return numbers;
}

/* Lane i takes the value of lane i ^ distance, which is the step of a reduction. */
INLINE vi swap_lanes(vi x, int distance) {
    vi swapped = {0};
    UNROLLED (i, LANES) swapped[i] = x[i ^ distance];
    return swapped;
}

INLINE vi max_ints(vi a, vi b) { return (vi)blend(a > b, (vf)a, (vf)b); }

INLINE float sum_lanes(vf x) {
    HALVING (distance) x += (vf)swap_lanes((vi)x, distance);
    return x[0];
}

INLINE float max_lanes(vf x) {
    HALVING (distance) {
        vf other = (vf)swap_lanes((vi)x, distance);
        x = blend(other > x, other, x);
    }
    return x[0];
}

/* The bits of the largest magnitude: at least PI_INFINITY_BITS if any value is not finite. */
INLINE uint32_t largest_magnitude(const float *x, int count) {
    vi largest = {0};
    for (int i = 0; i < count; i += LANES) largest = max_ints(largest, (vi)load_some(x + i, count - i) & INT32_MAX);
    HALVING (distance) largest = max_ints(largest, swap_lanes(largest, distance));
    return (uint32_t)largest[0];
}

/* Adding this leaves a small float's nearest integer in the low bits. */
#define ROUNDER 0x1.8p23F

/* Within 2e-7 of e^x. It gives 0 below -87, and levels off above 88. */
INLINE vf exponential(vf x) {
    vi vanishes = x < -87.0F;
    x = blend(x > 88.0F, splat(88.0F), x);
    vf rounded = multiply_add(x, splat(1.44269504F), splat(ROUNDER)), power = rounded - ROUNDER;
    vf rest = multiply_add(power, splat(-0.693359375F), x); /* ln 2 in two parts, the first exact in few bits */
    rest = multiply_add(power, splat(2.12194440e-4F), rest);
    static const float inverse_factorials[] = {1 / 120.0F, 1 / 24.0F, 1 / 6.0F, 0.5F, 1, 1};
    vf series = splat(1 / 720.0F);
    UNROLLED (i, PI_COUNT(inverse_factorials)) series = multiply_add(series, rest, splat(inverse_factorials[i]));
    return blend(vanishes, splat(0), series * (vf)(((vu)rounded + 127) << 23));
}

/* Turns infinities into NaN, ahead of a function that would level them off. */
INLINE vf poison(vf x) { return multiply_add(x, splat(0), x); }

INLINE vf sigmoid(vf x) { return 1.0F / (1.0F + exponential(-x)); }

INLINE vf at_most(vf x, float limit) { return blend(x > limit, splat(limit), x); }

/* cap * tanh(x / cap). Near zero a series takes over, where the quotient would lose its digits. */
INLINE vf soft_cap(vf x, float cap) {
    vf y = poison(x) * (1 / cap), square = y * y;
    vf series = y * (1.0F + square * (-1 / 3.0F + square * (2 / 15.0F + square * (-17 / 315.0F))));
    return blend(square < 0.04F, series, 2.0F * sigmoid(2.0F * y) - 1.0F) * cap;
}

INLINE vf gated(int activation, vf gate, vf up) {
    switch (activation) {
    case PI_SILU: return gate * sigmoid(gate) * up;
    case PI_GELU: return gate * sigmoid(1.59576912F * (gate + 0.044715F * gate * gate * gate)) * up;
    case PI_SIGMOID: return sigmoid(poison(gate)) * up;
    default:
        gate = at_most(poison(gate), 7);
        return gate * sigmoid(1.702F * gate) * (1.0F - at_most(-at_most(poison(up), 7), 7));
    }
}

/* The element-wise ops, as nodes of their own or as the tail of another. A glu's `other` is its gate. */
INLINE vf finish(const pi_node *node, vf x, vf other) {
    if (node->op == PI_OP_GLU) return gated(node->activation, other, x);
    if (node->op == PI_OP_ADD) return (x + other) * node->scale;
    return node->cap > 0 ? soft_cap(x * node->scale, node->cap) : x * node->scale;
}
