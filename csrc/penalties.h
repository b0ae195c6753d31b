/* What changes the logits before a token is picked: a bias, penalties on repeats, and a grammar's mask. */
#pragma once

#include "call.h"

#define PI_BANNED (-1e30F) /* a logit that is never picked, yet is safe in arithmetic */

typedef struct {
    double repeat_penalty, frequency_penalty, presence_penalty;
    int repeat_last_n; /* this and dry_penalty_last_n count tokens back; -1 is all */
    double dry_multiplier, dry_base;
    int dry_allowed_length, dry_penalty_last_n;
    /* These are borrowed, and may be NULL. The first two have a bit for each token. */
    const uint32_t *dry_breakers, *allowed;
    const int32_t *biased_tokens;
    const float *biases;
    int bias_count;
} pi_penalties;

bool pi_penalties_apply_to_any(const pi_penalties *penalties);

/* `counts` has a zero for each token, and is left so. */
void pi_apply_penalties(const pi_penalties *penalties, float *logits, int count, const int32_t *history, int length,
                        int32_t *counts);
