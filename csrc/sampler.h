/* Picks a token from logits. The filters run in this order: top-k, top-p, min-p, then the temperature. */
#pragma once

#include "call.h"

typedef struct {
    double temperature; /* 0 is greedy */
    int top_k;          /* 0 keeps all */
    double top_p, min_p;
    uint64_t random_state;
} pi_sampler;

typedef struct {
    float logit;
    int32_t token;
} pi_candidate;

bool pi_all_finite(const float *values, int count);

float pi_log_probability(const float *logits, int count, int32_t token);

/* Returns -1 if any logit is not finite. `scratch` has room for `count` candidates. */
int32_t pi_sample(pi_sampler *sampler, const float *logits, int count, pi_candidate *scratch);
