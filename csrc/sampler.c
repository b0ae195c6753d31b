#include "sampler.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "constants.h"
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

/* The k best logits lie in the k best blocks. */
static bool select_from_blocks(pi_logits logits, int k, pi_candidate *heap) {
    int all_blocks = PI_CEIL_DIV(logits.count, PI_SIEVE_BLOCK), block_count = PI_MIN(k, all_blocks);
    pi_candidate blocks[PI_SIEVE_TOP];
    if (!select_best(logits.block_maxima, all_blocks, block_count, blocks)) return false;
    for (int b = 0; b < block_count; b++) {
        __builtin_prefetch(logits.values + blocks[b].token * PI_SIEVE_BLOCK);
        __builtin_prefetch(logits.values + blocks[b].token * PI_SIEVE_BLOCK + PI_SIEVE_BLOCK / 2);
    }
    for (int i = 0; i < k; i++) heap[i] = (pi_candidate){-INFINITY, 0};
    float least = block_count == k ? blocks[0].logit : -INFINITY;
    for (int b = 0; b < block_count; b++) {
        int first = blocks[b].token * PI_SIEVE_BLOCK;
        for (int i = first; i < PI_MIN(first + PI_SIEVE_BLOCK, logits.count); i++) {
            pi_candidate candidate = {logits.values[i], i};
            if (candidate.logit >= least && beats(candidate, heap[0])) replace_worst(heap, k, candidate);
        }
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

/* The steps below take candidates whose best logit is 0, and return how many stay at the front. */

static double total_weight(const pi_candidate *candidates, int count) {
    double total = 0;
    for (int i = 0; i < count; i++) total += expf(candidates[i].logit);
    return total;
}

static int keep_from(double floor, pi_candidate *candidates, int count) {
    int kept = 0;
    for (int i = 0; i < count; i++)
        if (candidates[i].logit >= fmin(floor, 0)) candidates[kept++] = candidates[i];
    return kept;
}

static void put_best_at_zero(pi_candidate *candidates, int count) {
    float best = -INFINITY;
    for (int i = 0; i < count; i++) best = PI_MAX(best, candidates[i].logit);
    for (int i = 0; i < count; i++) candidates[i].logit -= best;
}

/* Keeps those whose surprise is nearest to the expected one. `logits` is scratch, with room for each token. */
static int keep_typical(double mass, pi_candidate *candidates, int count, float *logits) {
    double total = total_weight(candidates, count), expected = 0, sum = 0;
    for (int i = 0; i < count; i++) expected += expf(candidates[i].logit) / total * candidates[i].logit;
    for (int i = 0; i < count; i++) {
        logits[candidates[i].token] = candidates[i].logit;
        candidates[i].logit = -(float)fabs(candidates[i].logit - expected);
    }
    qsort(candidates, (size_t)count, sizeof *candidates, best_first);
    int kept = 0;
    for (; kept < count && sum <= mass * total; kept++) {
        candidates[kept].logit = logits[candidates[kept].token];
        sum += expf(candidates[kept].logit);
    }
    put_best_at_zero(candidates, kept);
    return kept;
}

static int keep_likeliest(const pi_sampler *sampler, pi_candidate *candidates, int count) {
    double total = sampler->top_p < 1 ? total_weight(candidates, count) : 0, mass = 0;
    /* Candidates below the second bound can't add up to the mass that top-p leaves out, so they need no sorting. */
    int kept = keep_from(log(fmax(sampler->min_p, (1 - sampler->top_p) * total / count)), candidates, count);
    if (sampler->top_p >= 1) return kept;
    qsort(candidates, (size_t)kept, sizeof *candidates, best_first);
    for (int i = 0; i < kept; i++) {
        mass += expf(candidates[i].logit);
        if (mass >= sampler->top_p * total) return i + 1;
    }
    return kept;
}

/* XTC: of those that reach the threshold, only the least likely stays. */
static int exclude_top_choices(double threshold, pi_candidate *candidates, int count) {
    qsort(candidates, (size_t)count, sizeof *candidates, best_first);
    double least = threshold * total_weight(candidates, count);
    int dropped = 0;
    while (dropped + 1 < count && expf(candidates[dropped + 1].logit) >= least) dropped++;
    memmove(candidates, candidates + dropped, (size_t)(count - dropped) * sizeof *candidates);
    put_best_at_zero(candidates, count - dropped);
    return count - dropped;
}

static void heat(double temperature, pi_candidate *candidates, int count) {
    for (int i = 0; i < count; i++) candidates[i].logit = (float)fmax(candidates[i].logit / temperature, -200);
}

/* Returns the chosen one with its probability. */
static pi_candidate draw(pi_sampler *sampler, const pi_candidate *candidates, int count) {
    double total = total_weight(candidates, count), left = next_uniform(&sampler->random_state) * total;
    int chosen = 0;
    for (; chosen < count - 1; chosen++) {
        left -= expf(candidates[chosen].logit);
        if (left < 0) break;
    }
    return (pi_candidate){(float)(expf(candidates[chosen].logit) / total), candidates[chosen].token};
}

/* Steers the surprise of the chosen tokens, in bits, towards tau. */
static int32_t mirostat(pi_sampler *sampler, pi_candidate *candidates, int count) {
    heat(sampler->temperature, candidates, count);
    count = keep_from(log(total_weight(candidates, count)) - sampler->mirostat_mu * log(2), candidates, count);
    pi_candidate chosen = draw(sampler, candidates, count);
    sampler->mirostat_mu -= sampler->mirostat_eta * (-log2f(chosen.logit) - sampler->mirostat_tau);
    return chosen.token;
}

static double deviation(const float *logits, int count) {
    double sum = 0, squares = 0, allowed = 0;
    for (int i = 0; i < count; i++) {
        if (logits[i] <= PI_BANNED / 2) continue;
        sum += logits[i];
        squares += (double)logits[i] * logits[i];
        allowed++;
    }
    return sqrt(fmax(squares / allowed - sum / allowed * (sum / allowed), 0));
}

void pi_log_probabilities(const float *logits, int count, int32_t token, int top, pi_candidate *out) {
    float best = logits[token];
    for (int i = 0; i < count; i++) best = PI_MAX(best, logits[i]);
    double total = 0;
    for (int i = 0; i < count; i++) total += expf(logits[i] - best);
    out[0] = (pi_candidate){logits[token], token};
    if (top) select_best(logits, count, top, out + 1);
    qsort(out + 1, (size_t)top, sizeof *out, best_first);
    for (int i = 0; i <= top; i++) out[i].logit = (float)((double)out[i].logit - best - log(total));
}

/* How many of the best logits the filters start from; 0 for all. */
static int first_cut(const pi_sampler *sampler) {
    return sampler->temperature == 0 ? 1 : sampler->mirostat ? 0 : sampler->top_k;
}

bool pi_takes_sieved_logits(const pi_sampler *sampler, int count) {
    int kept = first_cut(sampler);
    return kept > 0 && kept <= PI_SIEVE_TOP && kept < count && sampler->top_n_sigma <= 0 &&
           !pi_penalties_apply_to_any(&sampler->penalties);
}

int32_t pi_sample(pi_sampler *sampler, pi_logits row, const int32_t *history, int length,
                  const pi_sampler_scratch *scratch) {
    const float *logits = row.values;
    int count = row.count;
    if (pi_penalties_apply_to_any(&sampler->penalties)) {
        logits = memcpy(scratch->logits, logits, (size_t)count * sizeof *logits);
        if (!pi_all_finite(logits, count)) return -1;
        pi_apply_penalties(&sampler->penalties, scratch->logits, count, history, length, scratch->counts);
    }
    pi_candidate *candidates = scratch->candidates;
    int kept = first_cut(sampler);
    if (kept > 0 && kept < count) {
        if (!(row.block_maxima ? select_from_blocks(row, kept, candidates)
                               : select_best(logits, count, kept, candidates)))
            return -1;
        if (kept <= PI_SIEVE_TOP)
            qsort(candidates, (size_t)kept, sizeof *candidates, best_first); /* as the two differ in order */
    } else {
        if (!pi_all_finite(logits, count)) return -1;
        for (kept = 0; kept < count; kept++) candidates[kept] = (pi_candidate){logits[kept], kept};
    }
    if (kept == 1) return candidates[0].token;
    put_best_at_zero(candidates, kept);
    kept = keep_from(PI_BANNED / 4, candidates, kept);
    if (sampler->mirostat) return mirostat(sampler, candidates, kept);
    if (sampler->top_n_sigma > 0) kept = keep_from(-sampler->top_n_sigma * deviation(logits, count), candidates, kept);
    if (sampler->typical_p < 1) kept = keep_typical(sampler->typical_p, candidates, kept, scratch->logits);
    kept = keep_likeliest(sampler, candidates, kept);
    if (sampler->xtc_probability > 0 && next_uniform(&sampler->random_state) < sampler->xtc_probability)
        kept = exclude_top_choices(sampler->xtc_threshold, candidates, kept);
    heat(sampler->temperature, candidates, kept);
    return draw(sampler, candidates, kept).token;
}
