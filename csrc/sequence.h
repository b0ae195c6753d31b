/* A sequence of tokens, and the cache pages that hold their keys and values. */
#pragma once

#include <stdatomic.h>

#include "backend.h"
#include "draft.h"
#include "sampler.h"

typedef enum { PI_RUNNING, PI_STOP_EOS, PI_STOP_LENGTH, PI_STOP_CONTEXT, PI_STOP_NOT_FINITE } pi_stop;

typedef struct {
    int32_t id;
    int32_t *tokens;
    int token_count, token_capacity;
    int cached;      /* the first this many tokens are in the pages; the rest wait to be fed */
    pi_page **pages; /* as in pi_step */
    int page_count, page_capacity;
    /* For pi_generate: */
    pi_sampler sampler;
    pi_draft draft;
    int tokens_left;
    bool ignore_eos, keeps_cache; /* the second: once it has stopped */
    int logprobs_each;            /* 0, or 1 for a generated token's own and then those of the likeliest */
    pi_candidate *logprobs;       /* under the model's own distribution */
    int logprob_count, logprob_capacity;
    pi_stop stop;
} pi_sequence;

/* Pages are made on demand, reused, and destroyed with the pool. */
typedef struct {
    pi_device *device;
    const pi_graph *graph;
    pi_page *made;
    _Atomic(pi_page *) free[PI_PAGE_KINDS];
} pi_page_pool;

/* Gives the sequence the pages that its next `count` tokens need, and takes back those that have left every window.
 * One thread at a time may call this. */
bool pi_sequence_grow(pi_sequence *sequence, pi_page_pool *pool, int count, pi_call *call);

/* Empties the sequence's cache. Any thread may call this at any time, as a garbage collector does. */
void pi_sequence_release(pi_sequence *sequence, pi_page_pool *pool);

/* Keeps the first `length` tokens. If the pages can't go back to there, all of those tokens wait to be fed again. */
void pi_sequence_truncate(pi_sequence *sequence, pi_page_pool *pool, int length);

/* Has a sequence that is yet to be fed use the other's pages for its first tokens, at most `length`, which the two must
 * have in common. It takes only whole pages, and does nothing if those that it would need are gone. */
bool pi_sequence_share(pi_sequence *sequence, const pi_sequence *other, const pi_graph *graph, int length,
                       pi_call *call);

bool pi_sequence_append(pi_sequence *sequence, const int32_t *tokens, int count, pi_call *call);
void pi_sequence_free(pi_sequence *sequence);
void pi_page_pool_free(pi_page_pool *pool);
