#include "sampler.h"

#include <math.h>
#include <stdlib.h>

#include "half.h"

#define SCAN_BLOCK 64

bool pi_all_finite(const float *values, int count) {
    uint32_t carries = 0; /* only the largest exponent carries into the sign */
    for (int i = 0; i < count; i++) carries |= (pi_float_bits(values[i]) & PI_INFINITY_BITS) + (1U << 23);
    return !(carries >> 31);
}

/* Ties go to the lower id, so that the result doesn't depend on the sorting algorithm. */
static bool beats(pi_candidate a, pi_candidate b) {
    return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
}

static int best_first(const void *a, const void *b) {
    return beats(*(const pi_candidate *)b, *(const pi_candidate *)a) -
           beats(*(const pi_candidate *)a, *(const pi_candidate *)b);
}

/* The heap has its worst candidate on top. */
static void replace_worst(pi_candidate *heap, int size, pi_candidate candidate) {
    int at = 0;
    for (int child = 1; child < size; at = child, child = 2 * at + 1) {
        if (child + 1 < size && beats(heap[child], heap[child + 1])) child++;
        if (!beats(candidate, heap[child])) break;
        heap[at] = heap[child];
    }
    heap[at] = candidate;
}

/* Reads the logits once, since they may come straight from a GPU. A vector test skips most blocks. */
static bool select_best(const float *logits, int count, int k, pi_candidate *heap) {
    for (int i = 0; i < k; i++) heap[i] = (pi_candidate){-INFINITY, 0};
    for (int first = 0; first < count; first += SCAN_BLOCK) {
        int end = PI_MIN(first + SCAN_BLOCK, count), ordinary = -1;
        float bar = heap[0].logit;
        for (int i = first; i < end; i++) ordinary &= -((logits[i] <= bar) & (logits[i] > -INFINITY));
        if (ordinary) continue;
        if (!pi_all_finite(logits + first, end - first)) return false;
        for (int i = first; i < end; i++)
            if (logits[i] > heap[0].logit) replace_worst(heap, k, (pi_candidate){logits[i], i});
    }
    return true;
}

/* SplitMix64, scaled to [0, 1). */
static double next_uniform(uint64_t *state) {
    uint64_t z = *state += 0x9E3779B97F4A7C15U;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9U;
    z = (z ^ z >> 27) * 0x94D049BB133111EBU;
    return (double)((z ^ z >> 31) >> 11) * 0x1p-53;
}

/* Applies top-p and min-p to logits whose maximum is 0. Returns how many candidates stay at the front. */
static int filter(const pi_sampler *sampler, pi_candidate *candidates, int count) {
    double total = 0;
    for (int i = 0; sampler->top_p < 1 && i < count; i++) total += expf(candidates[i].logit);
    /* Candidates below the second bound can't add up to the mass that top-p leaves out, so they need no sorting. */
    double floor = fmin(0, log(fmax(sampler->min_p, (1 - sampler->top_p) * total / count)));
    int kept = 0;
    for (int i = 0; i < count; i++)
        if (candidates[i].logit >= floor) candidates[kept++] = candidates[i];
    if (sampler->top_p >= 1) return kept;
    qsort(candidates, (size_t)kept, sizeof *candidates, best_first);
    double mass = 0;
    for (int i = 0; i < kept; i++) {
        mass += expf(candidates[i].logit);
        if (mass >= sampler->top_p * total) return i + 1;
    }
    return kept;
}

static int32_t draw(pi_sampler *sampler, pi_candidate *candidates, int count) {
    double total = 0;
    for (int i = 0; i < count; i++) {
        candidates[i].logit = expf((float)fmax(candidates[i].logit / sampler->temperature, -200)); /* now a weight */
        total += candidates[i].logit;
    }
    double target = next_uniform(&sampler->random_state) * total, mass = 0;
    for (int i = 0; i < count - 1; i++) {
        mass += candidates[i].logit;
        if (mass > target) return candidates[i].token;
    }
    return candidates[count - 1].token;
}

float pi_log_probability(const float *logits, int count, int32_t token) {
    float best = logits[token];
    for (int i = 0; i < count; i++) best = PI_MAX(best, logits[i]);
    double total = 0;
    for (int i = 0; i < count; i++) total += expf(logits[i] - best);
    return (float)((double)logits[token] - best - log(total));
}

int32_t pi_sample(pi_sampler *sampler, const float *logits, int count, pi_candidate *scratch) {
    int k = sampler->temperature == 0 ? 1 : sampler->top_k;
    if (k > 0 && k < count) {
        if (!select_best(logits, count, k, scratch)) return -1;
        count = k;
    } else {
        if (!pi_all_finite(logits, count)) return -1;
        for (int i = 0; i < count; i++) scratch[i] = (pi_candidate){logits[i], i};
    }
    if (count == 1) return scratch[0].token;
    float best = -INFINITY;
    for (int i = 0; i < count; i++) best = PI_MAX(best, scratch[i].logit);
    for (int i = 0; i < count; i++) scratch[i].logit -= best;
    return draw(sampler, scratch, filter(sampler, scratch, count));
}
