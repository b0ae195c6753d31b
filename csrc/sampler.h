/* Picks a token from logits, with llama.cpp's settings in its order: the adjustments of penalties.h, top-n-sigma,
 * top-k, typical, top-p, min-p, XTC, then the temperature. Mirostat takes the place of the filters. */
#pragma once

#include "penalties.h"

typedef struct {
    double temperature; /* 0 is greedy */
    int top_k;          /* 0 keeps all */
    double top_p, min_p, typical_p, top_n_sigma, xtc_probability, xtc_threshold;
    int mirostat; /* 0 or 2 */
    double mirostat_tau, mirostat_eta;
    pi_penalties penalties;
    uint64_t random_state;
    double mirostat_mu;
} pi_sampler;

typedef struct {
    float logit;
    int32_t token;
} pi_candidate;

/* Each has room for the whole vocabulary. */
typedef struct {
    pi_candidate *candidates;
    float *logits;
    int32_t *counts; /* zero between calls */
} pi_sampler_scratch;

bool pi_all_finite(const float *values, int count);

/* Writes the log-probability of `token`, and then those of the `top` likeliest. The logits must be finite. */
void pi_log_probabilities(const float *logits, int count, int32_t token, int top, pi_candidate *out);

typedef struct {
    const float *values;
    int count;
    const float *block_maxima; /* if the row is sieved: see pi_step */
} pi_logits;

bool pi_takes_sieved_logits(const pi_sampler *sampler, int count);

/* Returns -1 if any logit is not finite. `history` has the tokens so far. */
int32_t pi_sample(pi_sampler *sampler, pi_logits row, const int32_t *history, int length,
                  const pi_sampler_scratch *scratch);
