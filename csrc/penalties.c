#include "penalties.h"

#include <math.h>

#define LONGEST_REPEAT 256 /* that DRY tells from a longer one */

static bool punishes_repeats(const pi_penalties *p) {
    return p->repeat_last_n && (p->repeat_penalty != 1 || p->frequency_penalty != 0 || p->presence_penalty != 0);
}

bool pi_penalties_apply_to_any(const pi_penalties *p) {
    return punishes_repeats(p) || p->dry_multiplier > 0 || p->allowed || p->bias_count;
}

static bool has_bit(const uint32_t *bits, int32_t token) { return bits && bits[token / 32] >> token % 32 & 1; }

/* Only the mask may go lower, so that no penalty makes a forbidden token the best. */
static float in_range(double logit) { return (float)fmin(fmax(logit, PI_BANNED / 2), -PI_BANNED); }

static int window_start(int last_n, int length) { return last_n < 0 ? 0 : PI_MAX(length - last_n, 0); }

static void punish_repeats(const pi_penalties *p, float *logits, int count, const int32_t *history, int length,
                           int32_t *counts) {
    int first = window_start(p->repeat_last_n, length);
    for (int i = first; i < length; i++)
        if (history[i] < count) counts[history[i]]++;
    for (int i = first; i < length; i++) {
        int32_t token = history[i];
        if (token >= count || !counts[token]) continue;
        double logit = logits[token] > 0 ? logits[token] / p->repeat_penalty : logits[token] * p->repeat_penalty;
        logits[token] = in_range(logit - counts[token] * p->frequency_penalty - p->presence_penalty);
        counts[token] = 0;
    }
}

/* DRY punishes a token by the longest run before it that the text has just repeated. No run goes past a breaker. */
static void punish_runs(const pi_penalties *p, float *logits, int count, const int32_t *history, int length,
                        int32_t *runs) {
    int first = window_start(p->dry_penalty_last_n, length), most = 0;
    while (most < PI_MIN(length - first, LONGEST_REPEAT) && !has_bit(p->dry_breakers, history[length - 1 - most]))
        most++;
    for (int next = first + 1; next < length; next++) {
        int run = 0;
        while (run < PI_MIN(most, next - first) && history[next - 1 - run] == history[length - 1 - run]) run++;
        if (history[next] < count) runs[history[next]] = PI_MAX(runs[history[next]], run);
    }
    for (int next = first + 1; next < length; next++) {
        int32_t token = history[next];
        if (token >= count || !runs[token]) continue;
        if (runs[token] >= p->dry_allowed_length && !has_bit(p->dry_breakers, token))
            logits[token] =
                in_range(logits[token] - p->dry_multiplier * pow(p->dry_base, runs[token] - p->dry_allowed_length));
        runs[token] = 0;
    }
}

void pi_apply_penalties(const pi_penalties *p, float *logits, int count, const int32_t *history, int length,
                        int32_t *counts) {
    for (int i = 0; i < p->bias_count; i++)
        if ((uint32_t)p->biased_tokens[i] < (uint32_t)count)
            logits[p->biased_tokens[i]] = in_range((double)logits[p->biased_tokens[i]] + p->biases[i]);
    if (punishes_repeats(p)) punish_repeats(p, logits, count, history, length, counts);
    if (p->dry_multiplier > 0) punish_runs(p, logits, count, history, length, counts);
    for (int32_t token = 0; p->allowed && token < count; token++)
        if (!has_bit(p->allowed, token)) logits[token] = PI_BANNED;
}
